// The functions that the library exports, for ctypes and for XLA. No exception leaves them.
#include <new>

#include "hadamard.h"
#include "wide/batch.h"
#include "xla/ffi/api/ffi.h"

namespace jaxerm {
namespace {

namespace ffi = xla::ffi;

template <class Work>
Error caught(Work work) {
  try {
    work();
    return Error::kNone;
  } catch (const BadArguments&) {
    return Error::kBadArguments;
  } catch (const std::bad_alloc&) {
    return Error::kOutOfMemory;
  } catch (...) {
    return Error::kInternal;
  }
}

Error try_to_run(const Arrays& arrays, const Settings& settings,
                 const std::atomic<Index>& interrupted) {
  return caught([&] {
    const Call call(arrays, settings, interrupted);
    settings.input == Input::kNarrow ? run(call) : wide::run(call);
  });
}

// Returns an array of rank zero, which `Call` refuses, if the buffer is not one that it can read.
Array describe(const ffi::AnyBuffer& buffer) {
  const ffi::DataType type = buffer.element_type();
  const bool is_double = type == ffi::F64 || type == ffi::S64;
  const auto shape = buffer.dimensions();
  if ((!is_double && type != ffi::F32 && type != ffi::S32) || shape.size() > kMostAxes) return {};
  Array array{buffer.untyped_data(), is_double ? 1 : 0, static_cast<Index>(shape.size()), {}};
  std::ranges::copy(shape, array.shape.begin());
  return array;
}

ffi::Error run_for_xla(ffi::RemainingArgs inputs, ffi::RemainingRets results,
                       ffi::Span<const Index> numbers) {
  Error error = Error::kBadArguments;
  if (inputs.size() == kCoefficients && results.size() == kSlots - kCoefficients &&
      numbers.size() * sizeof(Index) == sizeof(Settings)) {
    Arrays arrays{};
    for (size_t k = 0; k < kSlots; ++k) {
      arrays[k] = describe(k < kCoefficients ? *inputs.get<ffi::AnyBuffer>(k)
                                             : **results.get<ffi::AnyBuffer>(k - kCoefficients));
    }
    Settings settings{};
    std::memcpy(&settings, numbers.begin(), sizeof settings);
    error = try_to_run(arrays, settings, 0);
  }
  if (error == Error::kNone) return ffi::Error::Success();
  if (error == Error::kOutOfMemory) {
    return {ffi::ErrorCode::kResourceExhausted, "There is no memory left for jaxerm's kernels."};
  }
  return ffi::Error::Internal("jaxerm's kernels could not run this call. Pass engine='xla'.");
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

Index jaxerm_interface_version() { return kInterfaceVersion; }

// Returns 2 if this processor runs the build for AVX-512, 1 for AVX2, and otherwise 0.
Index jaxerm_instruction_level() {
#if defined(__x86_64__)
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 0;
  return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") ? 2 : 1;
#else
  return 0;
#endif
}

// Setting `interrupted` from another thread makes it return early, with the results unfinished.
Error jaxerm_run(const Arrays* arrays, const Settings* settings,
                 const std::atomic<Index>* interrupted) {
  return try_to_run(*arrays, *settings, *interrupted);
}

Error jaxerm_hadamard(const HadamardCall* call) {
  return caught([&] { run(*call); });
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    jaxerm_run_for_xla, run_for_xla,
    ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attr<ffi::Span<const Index>>("settings"));

}  // extern "C"
#pragma GCC visibility pop

}  // namespace jaxerm
