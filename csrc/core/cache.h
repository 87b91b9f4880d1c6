#pragma once

#include <functional>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>

namespace fuseline {

// Returns what `build` returned for the same key, in this process or an earlier one, and calls it
// only if there is no such result. The key must have all that the result depends on: source,
// options, architecture and compiler version. Thread-safe; builds run in parallel.
//
// Entries are files in FUSELINE_CACHE_DIR, or else in fuseline/ under the user's cache directory.
// A damaged entry is built again, and a directory that cannot be written only costs time.
// Past 512 MiB, the entries that were used longest ago go.
std::string cached(std::initializer_list<std::string_view> key,
                   const std::function<std::string()>& build);

// The same entries, for a caller that judges by itself whether one still holds. Weights have a
// folder of their own, of up to 32 GiB.
std::optional<std::string> find_in_cache(std::string_view key, bool is_weights = false);
void store_in_cache(std::string_view key, std::string_view value, bool is_weights = false);

}  // namespace fuseline
