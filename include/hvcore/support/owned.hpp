#pragma once

namespace hvcore::detail {

/// The part of std::unique_ptr that hvcore needs inside, for the same reason as lean_vector.
template <class T>
class owned {
 public:
  owned() = default;

  /// Takes the result of `new`.
  explicit owned(T* object) : object_(object) {}

  owned(owned&& other) noexcept : object_(other.object_) { other.object_ = nullptr; }

  owned& operator=(owned other) noexcept {
    T* const previous = object_;
    object_ = other.object_;
    other.object_ = previous;
    return *this;
  }

  ~owned() {
    if (object_ != nullptr) {
      destroy(object_);
    }
  }

  explicit operator bool() const { return object_ != nullptr; }
  [[nodiscard]] T* get() const { return object_; }
  T& operator*() const { return *object_; }
  T* operator->() const { return object_; }

 private:
  [[gnu::noinline]] static void destroy(T* object) { delete object; }

  T* object_ = nullptr;
};

}  // namespace hvcore::detail
