// Writes files so that a failure, such as a full disk, leaves those that were there.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

// Each file is written beside its target, and `commit` renames them all.
class Outputs {
 public:
  Outputs() = default;
  Outputs(const Outputs&) = delete;
  Outputs& operator=(const Outputs&) = delete;
  ~Outputs();

  void write(const std::string& path, std::string_view bytes);
  void commit();

 private:
  struct Pending {
    std::filesystem::path temporary, target;
  };
  std::vector<Pending> pending_;
};

// Throws if `output` is one of `inputs`, by whatever name.
void refuse_to_overwrite(const std::string& output, const std::vector<std::string>& inputs);
