// The extension module: every kernel, under its own name. They trust the checks in each family's __init__.py.
#pragma once

#include "native/binding.h"  // First, as Python.h requires.

#include "activations/cpu.h"
#include "losses/cpu.h"
#include "norms/cpu.h"
#include "optimizers/cpu.h"
#include "quantization/cpu.h"
#include "reductions/cpu.h"
#include "rope/cpu.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

// The instruction sets that this CPU can run, fastest first.
inline PyObject* instruction_sets(PyObject*, PyObject*) {
#if defined(__x86_64__)
  // Every CPU with AVX2 and FMA has F16C too.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  if (!avx2 || !avx512) return PyUnicode_FromString(avx2 ? "avx2 portable" : "portable");
  // Asked directly, because older compilers do not know this feature's name.
  unsigned eax = 0, ebx, ecx, edx;
  const bool bf16 = __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax >> 5 & 1);
  return PyUnicode_FromString(bf16 ? "avx512_bf16 avx512 avx2 portable" : "avx512 avx2 portable");
#elif defined(__aarch64__)
  return PyUnicode_FromString("neon portable");
#else
  return PyUnicode_FromString("portable");
#endif
}

#define KERNEL(name) method<name>(#name)
#define TEXT_OF(name) #name
#define DEFINE_MODULE(name) DEFINE_EXPANDED_MODULE(name)
#define DEFINE_EXPANDED_MODULE(name) PyMODINIT_FUNC PyInit_##name() { return create_module(TEXT_OF(name)); }

inline PyObject* create_module(const char* name) {
  static PyMethodDef methods[] = {
      {"instruction_sets", instruction_sets, METH_NOARGS, nullptr},
      KERNEL(adam_step),
      KERNEL(lion_step),
      KERNEL(adagrad_step),
      KERNEL(sgd_step),
      KERNEL(lamb_step),
      KERNEL(sum_of_squares),
      KERNEL(segment_norms),
      KERNEL(accumulate),
      KERNEL(quantize),
      KERNEL(dequantize),
      KERNEL(norm_forward),
      KERNEL(norm_backward),
      KERNEL(activation_forward),
      KERNEL(activation_backward),
      KERNEL(rotary),
      KERNEL(cross_entropy_forward),
      KERNEL(cross_entropy_backward),
      {},
  };
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT, name, nullptr, -1, methods, {}, {}, {}, {}};
  try {
    find_torch();
  } catch (const PythonError&) {
    return nullptr;
  }
  find_threads();
  return PyModule_Create(&definition);
}

DEFINE_MODULE(DSBACKEND_MODULE)
