#include "core/notifier.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "core/error.h"

namespace fuseline {

Notifier::Notifier() {
  if (pipe(ends_) != 0) fail("Cannot make a pipe: ", std::generic_category().message(errno), ".");
  for (const int end : ends_) {
    fcntl(end, F_SETFD, FD_CLOEXEC);
    fcntl(end, F_SETFL, O_NONBLOCK);
  }
}

Notifier::~Notifier() {
  for (const int end : ends_) close(end);
}

void Notifier::set(bool value) noexcept {
  char byte = 0;
  if (value == is_set_) return;
  if ((value ? write(ends_[1], &byte, 1) : read(ends_[0], &byte, 1)) == 1) is_set_ = value;
}

}  // namespace fuseline
