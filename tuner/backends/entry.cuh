// Compiled after a template's source. It gives that file's `launch` a C interface, which cuda_arguments.py calls.

#include <cstdint>
#include <cstring>
#include <exception>
#include <string>
#include <type_traits>
#include <utility>

#ifndef DYNAMIC_SHARED_BYTES
#define DYNAMIC_SHARED_BYTES 0
#endif

#ifndef __CUDA_ARCH__
namespace tuner_entry {

// A letter of Python's `struct`; for a pointer, also the size of what it points to, and f if that is floating.
template <class Type>
std::string tuner_kind() {
  if constexpr (std::is_pointer_v<Type>) {
    using tuner_value = std::remove_pointer_t<Type>;
    if constexpr (std::is_void_v<tuner_value>) return "Q0 ";
    else return "Q" + std::to_string(sizeof(tuner_value)) + (std::is_floating_point_v<tuner_value> ? "f " : " ");
  } else if constexpr (std::is_same_v<Type, bool>) {
    return "? ";
  } else if constexpr (std::is_floating_point_v<Type>) {
    return sizeof(Type) == 4 ? "f " : "d ";
  } else {
    static_assert(std::is_integral_v<Type>, "after the stream, `launch` takes pointers, integers, floats and bools");
    return {(std::is_signed_v<Type> ? "bh-i---q" : "BH-I---Q")[sizeof(Type) - 1], ' '};
  }
}

template <class Type>
Type tuner_read(const char* tuner_slot) {
  Type tuner_value;
  std::memcpy(&tuner_value, tuner_slot, sizeof(Type));
  return tuner_value;
}

template <class Function>
struct Caller {
  static_assert(sizeof(Function*) == 0, "declare it as: void launch(cudaStream_t stream, ...)");
};

template <class... Types>
struct Caller<void(cudaStream_t, Types...)> {
  using Places = std::index_sequence_for<Types...>;
  static std::string tuner_kinds() { return (std::string() + ... + tuner_kind<Types>()); }

  template <size_t... Place>
  static void tuner_call(cudaStream_t tuner_stream, const char* tuner_slots, std::index_sequence<Place...>) {
    launch(tuner_stream, tuner_read<Types>(tuner_slots + 8 * Place)...);
  }
};

using Launch = Caller<decltype(launch)>;

}  // namespace tuner_entry

#pragma GCC visibility push(default)
extern "C" {

int tuner_shared_bytes() { return DYNAMIC_SHARED_BYTES; }

const char* tuner_parameters() {
  static const std::string tuner_text = tuner_entry::Launch::tuner_kinds();
  return tuner_text.c_str();
}

// Each argument has eight bytes of the slots. Returns what went wrong, or null. A negative device means no card.
const char* tuner_launch(int tuner_device, cudaStream_t tuner_stream, const char* tuner_slots) {
  static thread_local std::string tuner_problem;
  try {
    if (tuner_device < 0 || cudaSetDevice(tuner_device) == cudaSuccess)
      tuner_entry::Launch::tuner_call(tuner_stream, tuner_slots, tuner_entry::Launch::Places{});
  } catch (const std::exception& tuner_error) {
    cudaGetLastError();  // or the next call would report it
    return (tuner_problem = tuner_error.what()).c_str();
  }
  cudaError_t tuner_code = tuner_device < 0 ? cudaSuccess : cudaGetLastError();
  if (tuner_code == cudaSuccess) return nullptr;
  return (tuner_problem = std::string(cudaGetErrorName(tuner_code)) + ": " + cudaGetErrorString(tuner_code)).c_str();
}

}
#pragma GCC visibility pop
#endif
