#pragma once

namespace fuseline {

// A flag that an event loop can wait for: a file descriptor that is readable while it is set.
class Notifier {
 public:
  Notifier();
  Notifier(const Notifier&) = delete;
  Notifier& operator=(const Notifier&) = delete;
  ~Notifier();

  int descriptor() const { return ends_[0]; }
  void set(bool value) noexcept;

 private:
  int ends_[2] = {-1, -1};
  bool is_set_ = false;
};

}  // namespace fuseline
