// Tensors from Python, errors to it, and exported functions, over the C ABI of tvm-ffi.
// Its C++ headers would double the time that the library takes to compile.
#pragma once

#include <tvm/ffi/extra/c_env_api.h>

#include <optional>
#include <string>
#include <utility>

struct Error {
  const char* kind;  // a class of Python's
  std::string message;

  Error operator<<(const char* text) const { return {kind, message + text}; }
  Error operator<<(int64_t number) const { return {kind, message + std::to_string(number)}; }
};

#define REQUIRE(condition) \
  if (!(condition)) throw Error{"ValueError", "A CUDA kernel needs " #condition ". "}

// Valid during the call that it was passed to.
struct Tensor {
  const DLTensor* view;

  int64_t size(int axis) const { return view->shape[axis]; }
  int64_t stride(int axis) const { return view->strides[axis]; }
  DLDataType dtype() const { return view->dtype; }
  DLDevice device() const { return view->device; }

  int64_t numel(int first_axis = 0) const {
    return first_axis == view->ndim ? 1 : size(first_axis) * numel(first_axis + 1);
  }

  bool is_contiguous() const {
    for (int axis = 0; axis < view->ndim; axis++)
      if (size(axis) > 1 && stride(axis) != numel(axis + 1)) return !numel();
    return true;
  }
};

using OptionalTensor = std::optional<Tensor>;

template <class T = void>
T* data(Tensor tensor) {
  return reinterpret_cast<T*>(static_cast<char*>(tensor.view->data) + tensor.view->byte_offset);
}

template <class T = void>
T* data(const OptionalTensor& tensor) {
  return tensor ? data<T>(*tensor) : nullptr;
}

template <class T>
T from_python(const TVMFFIAny& value) {
  int type = value.type_index;
  if constexpr (std::is_same_v<T, OptionalTensor>) {
    return type == kTVMFFINone ? T() : from_python<Tensor>(value);
  } else if constexpr (std::is_same_v<T, Tensor>) {
    REQUIRE(type == kTVMFFITensor || type == kTVMFFIDLTensorPtr);
    return {type == kTVMFFITensor ? TVMFFITensorGetDLTensorPtr(value.v_obj)
                                  : static_cast<DLTensor*>(value.v_ptr)};
  } else {
    if (std::is_floating_point_v<T> && type == kTVMFFIFloat) return value.v_float64;
    REQUIRE(type == kTVMFFIInt || type == kTVMFFIBool);
    return value.v_int64;
  }
}

// A function returns an integer or nothing.
template <class Result, class... Parameters>
int call_from_python(Result (*function)(Parameters...), const TVMFFIAny* arguments, int count,
                     TVMFFIAny* result) try {
  REQUIRE(count == sizeof...(Parameters));
  auto call = [&]<size_t... I>(std::index_sequence<I...>) {
    return function(from_python<Parameters>(arguments[I])...);
  };
  if constexpr (std::is_void_v<Result>) call(std::index_sequence_for<Parameters...>());
  else result->v_int64 = call(std::index_sequence_for<Parameters...>()), result->type_index = kTVMFFIInt;
  return 0;
} catch (const Error& error) {
  TVMFFIErrorSetRaisedFromCStr(error.kind, error.message.c_str());
  return -1;
}

#define EXPORT(function)                                                                               \
  extern "C" TVM_FFI_DLL_EXPORT int __tvm_ffi_##function(void*, const TVMFFIAny* arguments, int count, \
                                                         TVMFFIAny* result) {                          \
    return call_from_python(function, arguments, count, result);                                       \
  }
