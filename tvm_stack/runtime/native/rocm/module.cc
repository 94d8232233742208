// A library's code object as a TVM module, whose functions launch its kernels on the thread's stream.
#include <tvm/ffi/cast.h>
#include <tvm/ffi/dtype.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/extra/module.h>
#include <tvm/ffi/reflection/registry.h>

#include <array>
#include <cstring>
#include <map>
#include <mutex>
#include <string_view>
#include <vector>

#include "hip.h"

namespace tvmstack::hip {
namespace {
namespace ffi = tvm::ffi;

// In the order of hipModuleLaunchKernel's arguments.
constexpr std::array<std::string_view, 7> kLaunchTags = {
    "blockIdx.x",  "blockIdx.y",  "blockIdx.z", "threadIdx.x",
    "threadIdx.y", "threadIdx.z", "tirx.use_dyn_shared_memory"};
constexpr size_t kSharedBytes = 6;

// TVM's serialization, in which counts and sizes take 8 bytes.
class Reader {
 public:
  explicit Reader(std::string_view bytes) : rest_(bytes) {}

  template <typename T = uint64_t>
  T Value() {
    T value;
    std::memcpy(&value, Take(sizeof value).data(), sizeof value);
    return value;
  }

  std::string Text() { return std::string(Take(Value())); }

 private:
  std::string_view Take(uint64_t size) {
    if (size > rest_.size()) TVM_FFI_THROW(ValueError) << "the library's ROCm module is cut short";
    std::string_view head = rest_.substr(0, size);
    rest_.remove_prefix(size);
    return head;
  }

  std::string_view rest_;
};

struct Kernel {
  explicit Kernel(Reader& in) : name(in.Text()) {
    for (auto count = in.Value(); count--;) types.push_back(Checked(in.Value<DLDataType>()));
    for (auto count = in.Value(); count--;) extents.push_back(Place(in.Text()));
    for (auto count = in.Value(); count--;) {
      if (in.Value<int32_t>()) TVM_FFI_THROW(ValueError) << name << " takes a tensor map, which HIP lacks";
    }
  }

  DLDataType Checked(DLDataType type) const {
    bool number = type.code == kDLInt || type.code == kDLUInt || type.code == kDLFloat;
    if (type.code != kDLOpaqueHandle && !(number && type.lanes == 1 && (type.bits == 32 || type.bits == 64))) {
      TVM_FFI_THROW(ValueError) << name << " takes a " << ffi::DLDataTypeToString(type)
                                << ", and kernels take only addresses and numbers of 32 or 64 bits";
    }
    return type;
  }

  size_t Place(const std::string& tag) const {
    size_t place = 0;
    while (place < kLaunchTags.size() && kLaunchTags[place] != tag) ++place;
    if (place == kLaunchTags.size()) TVM_FFI_THROW(ValueError) << name << " needs " << tag << ", which HIP lacks";
    return place;
  }

  std::string name;
  std::vector<DLDataType> types;
  std::vector<size_t> extents;   // for each argument after those, its place in kLaunchTags
  std::map<int, void*> loaded;  // by device
};

union Argument {
  int64_t wide;  // also the bits of an address or a double
  int32_t narrow;
  float single;
};

class HipModule final : public ffi::ModuleObj {
 public:
  explicit HipModule(std::string_view bytes) {
    Reader in(bytes);
    if (std::string format = in.Text(); format != "hsaco") {
      TVM_FFI_THROW(ValueError) << "the library's ROCm module holds " << format << ", and not a code object";
    }
    for (auto count = in.Value(); count--;) {
      std::string name = in.Text();
      kernels_.emplace(name, Kernel(in));
    }
    code_ = in.Text();
  }

  ~HipModule() {
    for (auto [device, module] : loaded_) HIP_RELEASE(hipModuleUnload, module);
  }

  const char* kind() const final { return "hip"; }
  int GetPropertyMask() const final { return ffi::Module::kRunnable; }

  ffi::Optional<ffi::Function> GetFunction(const ffi::String& name) final {
    auto found = kernels_.find(name);
    if (found == kernels_.end()) return std::nullopt;
    auto launch = [self = ffi::GetObjectPtr<HipModule>(this), kernel = &found->second](
                      ffi::PackedArgs arguments, ffi::Any*) { self->Launch(*kernel, arguments); };
    return ffi::Function::FromPacked(launch);
  }

 private:
  // Each device loads the code object at its first launch.
  void* Load(Kernel& kernel, int device) {
    std::lock_guard lock(mutex_);
    if (auto found = kernel.loaded.find(device); found != kernel.loaded.end()) return found->second;
    void *module, *function;
    if (!loaded_.count(device)) {
      HIP_CALL(hipModuleLoadData, &module, code_.data());
      loaded_[device] = module;
    }
    HIP_CALL(hipModuleGetFunction, &function, loaded_[device], kernel.name.c_str());
    return kernel.loaded[device] = function;
  }

  void Launch(Kernel& kernel, ffi::PackedArgs arguments) {
    size_t count = kernel.types.size();
    if (size_t(arguments.size()) != count + kernel.extents.size()) {
      TVM_FFI_THROW(TypeError) << kernel.name << " takes " << count + kernel.extents.size()
                               << " arguments, and was given " << arguments.size();
    }
    auto* given = reinterpret_cast<const TVMFFIAny*>(arguments.data());
    std::vector<Argument> values(count);
    std::vector<void*> pointers(count);
    for (size_t i = 0; i < count; ++i) {
      if (kernel.types[i].code == kDLOpaqueHandle || kernel.types[i].bits == 64) {
        values[i].wide = given[i].v_int64;
      } else if (kernel.types[i].code == kDLFloat) {
        values[i].single = float(given[i].v_float64);
      } else {
        values[i].narrow = int32_t(given[i].v_int64);
      }
      pointers[i] = &values[i];
    }

    std::array<uint64_t, kLaunchTags.size()> shape = {1, 1, 1, 1, 1, 1, 0};
    for (size_t i = 0; i < kernel.extents.size(); ++i) {
      int64_t extent = given[count + i].v_int64;
      if (extent < 0 || extent > UINT32_MAX) Refuse(kernel, extent, kLaunchTags[kernel.extents[i]]);
      if (extent) shape[kernel.extents[i]] = extent;  // as on CUDA, an empty axis gets one idle block
    }
    for (size_t axis = 0; axis < 3; ++axis) {  // a dispatch counts threads, in 32 bits
      uint64_t threads = shape[axis] * shape[axis + 3];
      if (threads > UINT32_MAX) Refuse(kernel, threads, "the threads along one axis");
    }

    int device;
    HIP_CALL(hipGetDevice, &device);
    int status = functions().hipModuleLaunchKernel(
        Load(kernel, device), shape[0], shape[1], shape[2], shape[3], shape[4], shape[5], shape[kSharedBytes],
        TVMFFIEnvGetStream(kDLROCM, device), pointers.data(), nullptr);
    if (status) {
      TVM_FFI_THROW(RuntimeError) << describe("hipModuleLaunchKernel", status) << " for " << kernel.name
                                  << ", with " << shape[0] << "x" << shape[1] << "x" << shape[2] << " blocks of "
                                  << shape[3] << "x" << shape[4] << "x" << shape[5] << " threads";
    }
  }

  static void Refuse(const Kernel& kernel, int64_t value, std::string_view what) {
    TVM_FFI_THROW(ValueError) << kernel.name << " is launched with " << value << " for " << what
                              << ", and HIP takes 0 to " << UINT32_MAX;
  }

  std::map<std::string, Kernel> kernels_;
  std::string code_;
  std::mutex mutex_;             // over what is loaded, here and in the kernels
  std::map<int, void*> loaded_;  // by device
};
}  // namespace

TVM_FFI_STATIC_INIT_BLOCK() {
  ffi::reflection::GlobalDef().def("ffi.Module.load_from_bytes.hip", [](const ffi::Bytes& bytes) {
    return ffi::Module(ffi::make_object<HipModule>(std::string_view(bytes.data(), bytes.size())));
  });
}
}  // namespace tvmstack::hip
