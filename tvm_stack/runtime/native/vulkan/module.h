// TVM's device module. backends/vulkan/module.py writes its bytes, and gives the calling convention.
#pragma once
#include <tvm/ffi/extra/module.h>

#include <string_view>

#include "device_api.h"

namespace vulkan {

// Changes with the module's bytes, the calling convention or the functions in runtime.cc.
constexpr uint32_t kInterface = 1;

class Kernel {
 public:
  explicit Kernel(Shader shader) : shader_(std::move(shader)) {}

  void operator()(tvm::ffi::PackedArgs values) {
    const std::string& letters = shader_.arguments;
    REQUIRE(values.size() == static_cast<int>(letters.size()))
        << "The kernel " << shader_.name << " takes " << letters.size() << " arguments, not "
        << values.size();
    Launch launch;
    std::vector<std::pair<uint64_t, bool>> buffers;
    auto put = [&](auto value) {
      uint32_t at = (launch.size + sizeof value - 1) / sizeof value * sizeof value;
      REQUIRE(at + sizeof value <= kMostArgumentBytes)
          << "The kernel " << shader_.name << " has too many arguments.";
      memset(launch.arguments + launch.size, 0, at - launch.size);
      memcpy(launch.arguments + at, &value, sizeof value);
      launch.size = at + sizeof value;
    };
    for (int i = 0; i < values.size(); ++i) {
      auto integer = [&](int64_t least, int64_t most) {
        int64_t value = values[i].cast<int64_t>();
        REQUIRE(least <= value && value <= most)
            << "Argument " << i << " of the kernel " << shader_.name << " is " << value
            << ", and must be from " << least << " to " << most << ": use a smaller batch or context.";
        return static_cast<uint32_t>(value);
      };
      char letter = letters[i];
      if (letter == 'r' || letter == 'w') {
        buffers.push_back({reinterpret_cast<uint64_t>(values[i].cast<void*>()), letter == 'w'});
        put(buffers.back().first);
      }
      if (letter == 'i') put(integer(INT32_MIN, INT32_MAX));
      if (letter == 'u') put(integer(0, UINT32_MAX));
      if (letter == 'f') put(values[i].cast<float>());
      if ('x' <= letter && letter <= 'z') launch.grid[letter - 'x'] = integer(0, INT32_MAX);
    }
    Gpu& gpu = Gpu::Get(current_device);
    launch.pipeline = PipelineOn(gpu);
    launch.block_work = static_cast<double>(shader_.threads()) * shader_.thread_work;
    gpu.Dispatch(launch, buffers);
  }

 private:
  // Made at the first launch, outside the GPU's lock.
  std::shared_ptr<Pipeline> PipelineOn(Gpu& gpu) {
    gpu.device.RequireAlive();
    std::lock_guard lock(mutex_);
    auto& pipeline = pipelines_[&gpu];
    if (!pipeline) pipeline = std::make_shared<Pipeline>(gpu.device, gpu.cache, shader_);
    return pipeline;
  }

  Shader shader_;
  std::mutex mutex_;
  std::map<Gpu*, std::shared_ptr<Pipeline>> pipelines_;
};

class Module final : public tvm::ffi::ModuleObj {
 public:
  explicit Module(tvm::ffi::Bytes bytes) : bytes_(bytes) {
    std::string_view rest(bytes.data(), bytes.size());
    auto take = [&](size_t size) {
      REQUIRE(size <= rest.size()) << "The library's Vulkan kernels are cut short: build it again.";
      return std::exchange(rest, rest.substr(size)).substr(0, size);
    };
    auto word = [&] {
      uint32_t value;
      memcpy(&value, take(4).data(), 4);
      return value;
    };
    uint32_t interface = word();
    REQUIRE(interface == kInterface) << "The library's kernels are for Vulkan runtime "
                                     << interface << ", and this process has runtime " << kInterface
                                     << ": build it again.";
    while (!rest.empty()) {
      Shader shader;
      shader.name = take(word());
      shader.arguments = take(word());
      std::string_view spirv = take(word());
      shader.spirv.resize(spirv.size() / 4);
      memcpy(shader.spirv.data(), spirv.data(), 4 * shader.spirv.size());
      for (uint32_t& side : shader.block) side = word();
      shader.subgroup_size = word(), shader.full_subgroups = word(), shader.thread_work = word();
      auto& kernel = kernels_[shader.name];
      kernel = std::make_shared<Kernel>(std::move(shader));
    }
  }

  const char* kind() const final { return "vulkan"; }
  int GetPropertyMask() const final {
    return tvm::ffi::Module::kBinarySerializable | tvm::ffi::Module::kRunnable;
  }
  tvm::ffi::Bytes SaveToBytes() const final { return bytes_; }

  tvm::ffi::Optional<tvm::ffi::Function> GetFunction(const tvm::ffi::String& name) final {
    auto found = kernels_.find(name);
    if (found == kernels_.end()) return std::nullopt;
    return tvm::ffi::Function::FromPacked(
        [kernel = found->second](tvm::ffi::PackedArgs values, tvm::ffi::Any*) { (*kernel)(values); });
  }

 private:
  tvm::ffi::Bytes bytes_;
  std::map<std::string, std::shared_ptr<Kernel>> kernels_;
};

}  // namespace vulkan
