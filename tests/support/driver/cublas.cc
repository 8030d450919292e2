// Stands in for libcublasLt, after cublasLt.h and the reference's pages on cublasLtMatmul.
//
// Its heuristic offers three algorithms. The second is the fastest and needs a workspace, so only a
// caller that brings one and times them all gets it.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <map>
#include <set>
#include <vector>

#include "../emulator/device.h"
#include "driver.h"

using namespace stand_in;

namespace {

enum Status { kNotInitialised = 1, kAllocFailed = 3, kInvalidValue = 7, kArchMismatch = 8, kExecutionFailed = 13, kNotSupported = 15 };
enum Type { kFloat32 = 0, kFloat16 = 2, kInt8 = 3, kInt32 = 10, kBFloat16 = 14 };
enum Compute { kCompute32F = 68, kCompute32I = 72 };
enum Epilogue { kNone = 1, kRelu = 2, kBias = 4, kGelu = 32 };
enum Attribute { kTransA = 3, kTransB = 4, kEpilogue = 7, kBiasPointer = 8, kBatchCount = 5, kBatchOffset = 6, kMostWorkspace = 1 };

// Each attribute has its size in bytes, and its value.
struct Object { std::map<int, std::pair<size_t, int64_t>> attributes; int64_t operator[](int which) const { return attributes.at(which).second; } };
struct Operation : Object { int compute, scale; };
struct Layout : Object { int type; int64_t rows, columns, leading; };
struct Algorithm { uint64_t cost, workspace_bytes, unused[6]; };
struct Found { Algorithm algorithm; size_t workspace_bytes; int state; float waves; int reserved[4]; };

const Algorithm kAlgorithms[] = {{2, 0}, {1, 1 << 20}, {3, 0}};
std::set<const void*> handles, objects;

template <class Body> int status_of(const char* function, Body body) { return answer(function, Needs::nothing, body); }

template <class T> T& alive(T* object) {
  require(objects.count(object), kInvalidValue);
  return *object;
}

template <class T> int create(T** created, T value) { return objects.insert(*created = new T(value)), 0; }
template <class T> int destroy(T* object) { return objects.erase(object) ? delete object, 0 : kInvalidValue; }

int set(Object* object, int which, const void* value, size_t bytes) {
  if (!objects.count(object) || !value || !object->attributes.count(which)) return kInvalidValue;
  auto& [size, stored] = object->attributes[which];
  if (bytes != size) return kInvalidValue;
  stored = size == 4 ? *(const int32_t*)value : *(const int64_t*)value;
  return 0;
}

int item_bytes(int type) { return type == kInt8 ? 1 : type == kFloat16 || type == kBFloat16 ? 2 : 4; }

// Column-major d = epilogue(alpha · op(a) · op(b) + beta · c), of m rows and n columns.
struct Problem {
  Operation operation;
  Layout a, b, d;
  int64_t m = d.rows, n = d.columns, k = operation[kTransA] ? a.rows : a.columns, epilogue = operation[kEpilogue];

  void check(const Layout& c) const {
    for (const Layout* each : {&a, &b, &c, &d})
      require(each->leading >= each->rows && (*each)[kBatchCount] == d[kBatchCount] && d[kBatchCount] > 0, kInvalidValue);
    require((operation[kTransA] ? a.columns : a.rows) == m && c.rows == m && c.columns == n, kInvalidValue);
    require(operation[kTransB] ? b.rows == n && b.columns == k : b.rows == k && b.columns == n, kInvalidValue);
    require(d[kBatchCount] == 1 || d[kBatchOffset] >= d.leading * n, kInvalidValue);
    require(!(epilogue & kBias) || operation[kBiasPointer], kInvalidValue);
    require(std::set<int64_t>{kNone, kRelu, kBias, kRelu | kBias, kGelu, kGelu | kBias}.count(epilogue), kNotSupported);
    require(a.type == b.type && c.type == d.type, kNotSupported);
    if (a.type == kInt8) {
      require(operation.compute == kCompute32I && operation.scale == kInt32 && d.type == kInt32, kNotSupported);
      require(operation[kTransA] && !operation[kTransB] && epilogue == kNone, kNotSupported);
      require((a.leading | b.leading | d.leading | m | k) % 4 == 0, kNotSupported);
    } else {
      require(operation.compute == kCompute32F && operation.scale == kFloat32 && a.type != kInt32, kNotSupported);
      require(d.type == a.type || d.type == kFloat32, kNotSupported);
      require(a.type != kBFloat16 || capability() >= 80, kNotSupported);
    }
  }

  static double read(const void* base, int type, size_t at) {
    if (type == kFloat32) return ((const float*)base)[at];
    if (type == kInt32) return ((const int32_t*)base)[at];
    if (type == kInt8) return ((const int8_t*)base)[at];
    return ptx::to_float(type == kFloat16 ? ptx::f16 : ptx::bf16, ((const uint16_t*)base)[at]);
  }

  // Its GELU is the tanh form.
  double finished(double x, int64_t row) const {
    if (epilogue & kBias) x += read((const void*)operation[kBiasPointer], d.type, row);
    if (epilogue & kGelu) return x / 2 * (1 + std::tanh(std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)));
    return epilogue & kRelu ? std::max(x, 0.0) : x;
  }

  // With a beta of zero, c is not read.
  void compute(double alpha, const void* left, const void* right, double beta, const void* added, const Layout& c, void* out) const {
    const bool turn_a = operation[kTransA], turn_b = operation[kTransB];
    for (int64_t each = 0; each < d[kBatchCount]; ++each) {
      const int64_t a_start = each * a[kBatchOffset], b_start = each * b[kBatchOffset], d_start = each * d[kBatchOffset];
      for (int64_t j = 0; j < n; ++j)
        for (int64_t i = 0; i < m; ++i) {
          double sum = 0;
          for (int64_t p = 0; p < k; ++p)
            sum += read(left, a.type, a_start + (turn_a ? p + i * a.leading : i + p * a.leading)) *
                   read(right, b.type, b_start + (turn_b ? j + p * b.leading : p + j * b.leading));
          sum = alpha * sum + (beta ? beta * read(added, c.type, each * c[kBatchOffset] + i + j * c.leading) : 0);
          const size_t at = d_start + i + j * d.leading;
          if (d.type == kInt32) ((int32_t*)out)[at] = (int64_t)sum;
          else if (d.type == kFloat32) ((float*)out)[at] = finished(sum, i);
          else ((uint16_t*)out)[at] = ptx::from_float(d.type == kFloat16 ? ptx::f16 : ptx::bf16, finished(sum, i));
        }
    }
  }
};

bool holds(const void* at, const Layout& layout) {
  const int64_t items = (layout[kBatchCount] - 1) * layout[kBatchOffset] + (layout.columns - 1) * layout.leading + layout.rows;
  return allocated(at, items * item_bytes(layout.type));
}

}  // namespace

extern "C" {

size_t cublasLtGetVersion() { return 130000; }

const char* cublasLtGetStatusName(int status) {
  switch (status) {
    case kNotInitialised: return "CUBLAS_STATUS_NOT_INITIALIZED";
    case kAllocFailed: return "CUBLAS_STATUS_ALLOC_FAILED";
    case kInvalidValue: return "CUBLAS_STATUS_INVALID_VALUE";
    case kExecutionFailed: return "CUBLAS_STATUS_EXECUTION_FAILED";
    case kNotSupported: return "CUBLAS_STATUS_NOT_SUPPORTED";
  }
  return "<unknown>";
}

int cublasLtCreate(void** handle) {
  return status_of(__func__, [&] {
    require(driver_version() >= 13000 && !cuInit(0), kNotInitialised);
    handles.insert(*handle = new char);
  });
}
int cublasLtDestroy(void* handle) { return handles.erase(handle) ? 0 : kNotInitialised; }

int cublasLtMatmulDescCreate(Operation** created, int compute, int scale) {
  return create(created, {{{{kTransA, {4, 0}}, {kTransB, {4, 0}}, {kEpilogue, {4, kNone}}, {kBiasPointer, {8, 0}}}}, compute, scale});
}
int cublasLtMatrixLayoutCreate(Layout** created, int type, uint64_t rows, uint64_t columns, int64_t leading) {
  return create(created, {{{{kBatchCount, {4, 1}}, {kBatchOffset, {8, 0}}}}, type, (int64_t)rows, (int64_t)columns, leading});
}
int cublasLtMatmulPreferenceCreate(Object** created) { return create(created, {{{kMostWorkspace, {8, 0}}}}); }
int cublasLtMatmulDescDestroy(Operation* object) { return destroy(object); }
int cublasLtMatrixLayoutDestroy(Layout* object) { return destroy(object); }
int cublasLtMatmulPreferenceDestroy(Object* object) { return destroy(object); }
int cublasLtMatmulDescSetAttribute(Object* of, int which, const void* value, size_t bytes) { return set(of, which, value, bytes); }
int cublasLtMatrixLayoutSetAttribute(Object* of, int which, const void* value, size_t bytes) { return set(of, which, value, bytes); }
int cublasLtMatmulPreferenceSetAttribute(Object* of, int which, const void* value, size_t bytes) { return set(of, which, value, bytes); }

// With STAND_IN_NO_FUSION, no algorithm takes an epilogue.
int cublasLtMatmulAlgoGetHeuristic(void* handle, Operation* operation, Layout* a, Layout* b, Layout* c, Layout* d,
                                   Object* preference, int most, Found* found, int* count) {
  return status_of(__func__, [&] {
    require(handles.count(handle), kNotInitialised);
    require(most > 0, kInvalidValue);
    const Problem problem{alive(operation), alive(a), alive(b), alive(d)};
    problem.check(alive(c));
    require(problem.epilogue == kNone || !getenv("STAND_IN_NO_FUSION"), kNotSupported);
    *count = 0;
    for (const Algorithm& each : kAlgorithms)
      if (*count < most && each.workspace_bytes <= (uint64_t)alive(preference)[kMostWorkspace])
        found[(*count)++] = {each, each.workspace_bytes};
  });
}

int cublasLtMatmul(void* handle, Operation* operation, const void* alpha, const void* left, Layout* a, const void* right, Layout* b,
                   const void* beta, const void* added, Layout* c, void* out, Layout* d, const Algorithm* algorithm,
                   void* workspace, size_t workspace_bytes, CUstream stream) {
  return status_of(__func__, [&] {
    require(handles.count(handle), kNotInitialised);
    const Problem problem{alive(operation), alive(a), alive(b), alive(d)};
    problem.check(alive(c));
    const Algorithm chosen = algorithm ? *algorithm : kAlgorithms[0];
    require(alpha && beta && left && right && out && (added != out || c == d), kInvalidValue);
    require(workspace_bytes >= chosen.workspace_bytes && (uintptr_t)workspace % 256 == 0, kInvalidValue);
    require(((uintptr_t)left | (uintptr_t)right | (uintptr_t)out) % 256 == 0, kNotSupported);  // as the heuristic assumed
    const double of_product = Problem::read(alpha, operation->scale, 0), of_added = Problem::read(beta, operation->scale, 0);
    for (double factor : {of_product, of_added}) require(operation->scale != kInt32 || factor == 0 || factor == 1, kNotSupported);
    require(!of_added || added, kInvalidValue);
    require(!of_added || (uintptr_t)added % 256 == 0, kNotSupported);
    const Layout added_layout = *c;
    const Work work = [=] {
      const void* bias = (const void*)problem.operation[kBiasPointer];
      if (!holds(left, problem.a) || !holds(right, problem.b) || !holds(out, problem.d) ||
          (of_added && !holds(added, added_layout)) || (workspace_bytes && !allocated(workspace, workspace_bytes)) ||
          (problem.epilogue & kBias && !allocated(bias, problem.m * item_bytes(problem.d.type))))
        return spoil_context("cuBLASLt is given memory that is not the device's");
      count(touch(left) | touch(right) | touch(out) ? "warm kernels" : "cold kernels");
      problem.compute(of_product, left, right, of_added, added, added_layout, out);
    };
    require(!answer("a launch by cuBLASLt", Needs::context, [&] { enqueue_kernel(stream, chosen.cost, work); }), kExecutionFailed);
  });
}

}
