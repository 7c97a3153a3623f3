// Calling a kernel from Python. Tensors are read through their Python methods, so nothing here depends on torch's ABI.
#pragma once

#define Py_LIMITED_API 0x030A0000
#include <Python.h>

#include <memory>
#include <stdexcept>
#include <tuple>
#include <utility>
#include <vector>

#include "native/array.h"
#include "native/threads.h"

struct PythonError {};  // Thrown once Python's error indicator is set.

struct Release {
  void operator()(PyObject* object) const { Py_DECREF(object); }
};
using Object = std::unique_ptr<PyObject, Release>;

inline Object owned(PyObject* object) {
  if (!object) throw PythonError{};
  return Object(object);
}

// Looked up once, and kept for the life of the process.
inline struct {
  PyObject *float32, *bfloat16, *float16, *get_num_threads;
  PyObject *data_ptr, *dtype, *itemsize, *numel, *storage_offset;
} torch;

inline void find_torch() {
  const Object module = owned(PyImport_ImportModule("torch"));
  auto member = [&](const char* name) { return owned(PyObject_GetAttrString(module.get(), name)).release(); };
  auto text = [](const char* name) { return owned(PyUnicode_InternFromString(name)).release(); };
  torch = {member("float32"), member("bfloat16"), member("float16"), member("get_num_threads"),
           text("data_ptr"), text("dtype"), text("itemsize"), text("numel"), text("storage_offset")};
}

template <class T>
T from_python(PyObject* object);

template <>
inline int64_t from_python(PyObject* object) {
  const int64_t value = PyLong_AsLongLong(object);
  if (value == -1 && PyErr_Occurred()) throw PythonError{};
  return value;
}

template <>
inline double from_python(PyObject* object) {
  const double value = PyFloat_AsDouble(object);
  if (value == -1 && PyErr_Occurred()) throw PythonError{};
  return value;
}

template <>
inline float from_python(PyObject* object) { return float(from_python<double>(object)); }

template <>
inline bool from_python(PyObject* object) { return from_python<int64_t>(object) != 0; }

template <>
inline Array from_python(PyObject* tensor) {
  if (tensor == Py_None) return {};
  auto call = [&](PyObject* method) {
    return from_python<int64_t>(owned(PyObject_CallMethodObjArgs(tensor, method, nullptr)).get());
  };
  const Object dtype = owned(PyObject_GetAttr(tensor, torch.dtype));
  const int64_t address = call(torch.data_ptr), size = call(torch.numel);
  const int64_t item_size = from_python<int64_t>(owned(PyObject_GetAttr(dtype.get(), torch.itemsize)).get());
  if (size > 0 && (address == 0 || address == call(torch.storage_offset) * item_size)) {
    PyErr_SetString(PyExc_ValueError, "A tensor has no memory: its storage was freed, or it only wraps other tensors.");
    throw PythonError{};
  }
  Array array{reinterpret_cast<void*>(address), size};
  if (dtype.get() == torch.float32) array.dtype = DType::kFloat;
  if (dtype.get() == torch.bfloat16) array.dtype = DType::kBFloat16;
  if (dtype.get() == torch.float16) array.dtype = DType::kHalf;
  return array;
}

template <>
inline std::vector<Array> from_python(PyObject* list) {
  const Py_ssize_t count = PyList_Size(list);
  if (count < 0) throw PythonError{};
  std::vector<Array> arrays;
  for (Py_ssize_t index = 0; index < count; ++index) arrays.push_back(from_python<Array>(PyList_GetItem(list, index)));
  return arrays;
}

struct WithoutGil {
  PyThreadState* state = PyEval_SaveThread();
  ~WithoutGil() { PyEval_RestoreThread(state); }
};

template <class... Args, size_t... kIndex>
void invoke(void (*kernel)(Args...), PyObject* const* objects, std::index_sequence<kIndex...>) {
  std::tuple<Args...> args{from_python<Args>(objects[kIndex])...};
  thread_limit = int(from_python<int64_t>(owned(PyObject_CallNoArgs(torch.get_num_threads)).get()));
  const WithoutGil released;
  std::apply(kernel, std::move(args));
}

template <class... Args>
PyObject* call_kernel(void (*kernel)(Args...), PyObject* const* objects, Py_ssize_t count) {
  if (count != sizeof...(Args)) {
    return PyErr_Format(PyExc_TypeError, "The kernel takes %zu arguments, not %zd. Reinstall dsbackend to rebuild it.",
                        sizeof...(Args), count);
  }
  try {
    invoke(kernel, objects, std::index_sequence_for<Args...>{});
  } catch (const PythonError&) {
    return nullptr;
  } catch (const std::out_of_range& error) {
    return PyErr_Format(PyExc_IndexError, "%s", error.what());
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  }
  // Not Py_RETURN_NONE: from Python 3.12's headers it takes no reference, which breaks the older versions.
  return Py_BuildValue("");
}

template <auto kernel>
PyMethodDef method(const char* name) {
  PyObject* (*entry)(PyObject*, PyObject* const*, Py_ssize_t) = [](PyObject*, PyObject* const* args, Py_ssize_t count) {
    return call_kernel(kernel, args, count);
  };
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(entry)), METH_FASTCALL, nullptr};
}
