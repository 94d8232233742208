// A shader, and what one device's driver compiles it to.
#pragma once
#include "pipeline_cache.h"

namespace vulkan {

// `Shader` in backends/vulkan/module.py.
struct Shader {
  std::string name;
  std::string arguments;  // a letter each
  std::vector<uint32_t> spirv;
  uint32_t block[3], subgroup_size, full_subgroups, thread_work;

  uint64_t threads() const { return uint64_t{block[0]} * block[1] * block[2]; }
};

class Pipeline {
 public:
  Pipeline(Device& device, PipelineCache& cache, const Shader& shader) : device_(device) {
    uint32_t lanes = Lanes(shader);
    Check(shader, lanes);
    VkComputePipelineCreateInfo info{VK_STRUCTURE_TYPE_COMPUTE_PIPELINE_CREATE_INFO};
    info.layout = device.layout;
    auto& stage = info.stage;
    stage = {VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_CREATE_INFO, nullptr, 0, VK_SHADER_STAGE_COMPUTE_BIT};
    stage.pName = "main";
    VkPipelineShaderStageRequiredSubgroupSizeCreateInfo pin{
        VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_REQUIRED_SUBGROUP_SIZE_CREATE_INFO, nullptr, lanes};
    if (lanes && device.pins_subgroups) stage.pNext = &pin;
    if (shader.full_subgroups) stage.flags = VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT;

    VkShaderModuleCreateInfo code{VK_STRUCTURE_TYPE_SHADER_MODULE_CREATE_INFO, nullptr, 0,
                                  4 * shader.spirv.size(), shader.spirv.data()};
    VK(device, vkCreateShaderModule, device.handle, &code, nullptr, &stage.module);
    VkResult result = vkCreateComputePipelines(device.handle, cache.handle, 1, &info, nullptr, &handle);
    vkDestroyShaderModule(device.handle, stage.module, nullptr);
    device.Check(result, ("compiling the kernel " + shader.name).c_str());
    cache.NotePipeline();
  }
  Pipeline(const Pipeline&) = delete;
  ~Pipeline() { vkDestroyPipeline(device_.handle, handle, nullptr); }

  VkPipeline handle;

 private:
  // The subgroup size to pin, or 0. A row too short for the widest subgroups gets the widest that it fills.
  uint32_t Lanes(const Shader& shader) const {
    if (shader.subgroup_size || !shader.full_subgroups || !device_.pins_subgroups)
      return shader.subgroup_size;
    uint32_t lanes = device_.v13.maxSubgroupSize;
    while (lanes > device_.v13.minSubgroupSize && shader.block[0] % lanes) lanes /= 2;
    return lanes == device_.v13.maxSubgroupSize ? 0 : lanes;
  }

  // Drivers check none of this, and would give wrong answers.
  void Check(const Shader& shader, uint32_t lanes) const {
    auto need = [&](bool met, const char* what, uint64_t amount) {
      REQUIRE(met) << "The kernel " << shader.name << " needs " << what << " " << amount << ", which the GPU "
                   << device_.name << " cannot give: build with a profile that fits it.";
    };
    auto& limits = device_.properties.limits;
    auto& v13 = device_.v13;
    need(shader.threads() <= limits.maxComputeWorkGroupInvocations, "blocks of", shader.threads());
    for (int axis = 0; axis < 3; ++axis) {
      need(shader.block[axis] <= limits.maxComputeWorkGroupSize[axis], "a block side of", shader.block[axis]);
    }
    if (uint64_t size = lanes) {
      bool within = v13.minSubgroupSize <= size && size <= v13.maxSubgroupSize;
      need(within && (device_.pins_subgroups || v13.minSubgroupSize == v13.maxSubgroupSize), "subgroups of",
           size);
      need(!device_.pins_subgroups || shader.threads() <= size * v13.maxComputeWorkgroupSubgroups,
           "a subgroup count of", shader.threads() / size);
    }
    if (shader.full_subgroups) {
      uint32_t size = lanes ? lanes : v13.maxSubgroupSize;
      need(device_.fills_subgroups && shader.block[0] % size == 0, "full subgroups in a row of",
           shader.block[0]);
    }
  }

  Device& device_;
};

}  // namespace vulkan
