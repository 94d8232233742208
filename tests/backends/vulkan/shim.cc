// A libvulkan.so.1 that makes lavapipe play other devices. shim.py lists the settings.
// It links to a renamed copy of the real loader, which supplies every call that is not here.
#include <dlfcn.h>
#include <unistd.h>
#include <vulkan/vulkan_core.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <sstream>
#include <string>
#include <vector>

#define REAL(name) reinterpret_cast<PFN_##name>(dlsym(RTLD_NEXT, #name))
#define LOCK std::lock_guard lock(all.mutex)

namespace {

struct Fake {
  std::map<std::string, std::string> settings;
  uint64_t submissions = 0, allocations = 0, bytes = 0;
  bool lost = false;

  bool Has(const char* name) const { return settings.count(name); }
  bool Is(const char* name, const char* value) const { return Has(name) && settings.at(name) == value; }
  uint64_t Number(const char* name, uint64_t usual = ~0ul) const {
    return Has(name) ? std::stoull(settings.at(name)) : usual;
  }
};

struct Memory {
  uint64_t size, type;
  bool coherent;
  char* real = nullptr;
  std::vector<char> shadow;  // what the host sees of memory that is not coherent
};

struct State {
  std::recursive_mutex mutex;
  std::vector<Fake> fakes;
  std::map<VkPhysicalDevice*, Fake*> physical;  // a fake's handle points to the real one
  std::map<void*, Fake*> logical;               // by the dispatch table, which queues and commands share
  std::map<VkDeviceMemory, Memory> memory;
  std::map<std::string, uint64_t> counts;

  State() {
    std::istringstream devices(getenv("VULKAN_SHIM"));
    for (std::string device, key, value; std::getline(devices, device, ';');) {
      auto& settings = fakes.emplace_back().settings;
      for (std::istringstream in(device); std::getline(in, key, '=') && std::getline(in, value, ',');) {
        settings[key] = value;
      }
    }
  }
}& all = *new State;

VkPhysicalDevice Real(VkPhysicalDevice fake) { return *reinterpret_cast<VkPhysicalDevice*>(fake); }

Fake& Of(VkPhysicalDevice fake) {
  LOCK;
  return *all.physical.at(reinterpret_cast<VkPhysicalDevice*>(fake));
}

Fake& Of(void* handle) {
  LOCK;
  return *all.logical.at(*static_cast<void**>(handle));
}

void Count(const char* name, uint64_t amount = 1) {
  LOCK;
  all.counts[name] += amount;
}

// The validation layers lie below, and know only lavapipe's own limits.
void Expect(bool met, const char* what) {
  if (!met) fprintf(stderr, "Validation Error: the played device does not allow this %s\n", what);
}

template <typename T>
T* Find(const void* chain, VkStructureType type) {
  auto* link = static_cast<const VkBaseInStructure*>(chain);
  while (link && link->sType != type) link = link->pNext;
  return const_cast<T*>(reinterpret_cast<const T*>(link));
}
#define FIND(name, chain, tag) Find<VkPhysicalDevice##name>(chain, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_##tag)
#define SET(from, field) (from).field = fake.Number(#field, (from).field)

template <typename Visit>
void EachFeature(const void* chain, Visit visit) {
#define VISIT(from, field) visit(#field, (from).field)
  if (auto* f = FIND(Features2, chain, FEATURES_2)) {
    VISIT(f->features, shaderInt16), VISIT(f->features, shaderInt64), VISIT(f->features, robustBufferAccess);
  }
  if (auto* f = FIND(Vulkan11Features, chain, VULKAN_1_1_FEATURES)) VISIT(*f, storageBuffer16BitAccess);
  if (auto* f = FIND(Vulkan12Features, chain, VULKAN_1_2_FEATURES)) {
    VISIT(*f, bufferDeviceAddress), VISIT(*f, storageBuffer8BitAccess), VISIT(*f, shaderFloat16);
    VISIT(*f, shaderInt8), VISIT(*f, vulkanMemoryModel), VISIT(*f, scalarBlockLayout);
  }
  if (auto* f = FIND(Vulkan13Features, chain, VULKAN_1_3_FEATURES)) {
    VISIT(*f, shaderIntegerDotProduct), VISIT(*f, subgroupSizeControl), VISIT(*f, computeFullSubgroups);
  }
  if (auto* f = FIND(CooperativeMatrixFeaturesKHR, chain, COOPERATIVE_MATRIX_FEATURES_KHR)) {
    VISIT(*f, cooperativeMatrix);
  }
}

// A discrete card's: its own memory, then the host's uncached and cached. All are lavapipe's one type.
constexpr VkMemoryPropertyFlags kTypes[] = {
    VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT,
    VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT,
    VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT |
        VK_MEMORY_PROPERTY_HOST_CACHED_BIT};
constexpr const char* kTypeBytes[] = {"device_bytes", "uncached_bytes", "cached_bytes"};
constexpr uint32_t kCachedType = 2;
constexpr uint64_t kAtom = 256, kHeapBytes = 8ul << 30;

VkResult Synchronize(uint32_t count, const VkMappedMemoryRange* ranges, bool flush) {
  LOCK;
  for (auto* range = ranges; range < ranges + count; ++range) {
    Memory& memory = all.memory.at(range->memory);
    Expect(range->offset % kAtom + range->size % kAtom == 0 && range->offset + range->size <= memory.size,
           "range");
    if (memory.coherent) continue;
    char *host = memory.shadow.data() + range->offset, *device = memory.real + range->offset;
    memcpy(flush ? device : host, flush ? host : device, range->size);
  }
  return VK_SUCCESS;
}

VkResult MatrixShapes(VkPhysicalDevice device, uint32_t* count, VkCooperativeMatrixPropertiesKHR* shapes) {
  uint32_t side = Of(device).Number("matrix", 8);
  auto half = VK_COMPONENT_TYPE_FLOAT16_KHR, single = VK_COMPONENT_TYPE_FLOAT32_KHR;
  *count = 2;
  if (!shapes) return VK_SUCCESS;
  Expect(shapes[1].sType == VK_STRUCTURE_TYPE_COOPERATIVE_MATRIX_PROPERTIES_KHR, "sType");
  shapes[0] = {shapes->sType, nullptr, 16, 16, 16, half, half, half, half, false, VK_SCOPE_SUBGROUP_KHR};
  shapes[1] = {shapes->sType,        nullptr, side, side, side, half, half, single, single, false,
               VK_SCOPE_SUBGROUP_KHR};
  return VK_SUCCESS;
}

}  // namespace

extern "C" {

uint64_t shim_count(const char* name) {
  LOCK;
  return all.counts[name];
}

// What the devices say of themselves.

VkResult vkEnumeratePhysicalDevices(VkInstance instance, uint32_t* count, VkPhysicalDevice* devices) {
  LOCK;
  VkPhysicalDevice real;
  REAL(vkEnumeratePhysicalDevices)(instance, count, nullptr);
  REAL(vkEnumeratePhysicalDevices)(instance, &(*count = 1), &real);
  *count = all.fakes.size();
  for (uint32_t i = 0; devices && i < *count; ++i) {
    auto* handle = new VkPhysicalDevice(real);
    all.physical[handle] = &all.fakes[i];
    devices[i] = reinterpret_cast<VkPhysicalDevice>(handle);
  }
  return VK_SUCCESS;
}

PFN_vkVoidFunction vkGetInstanceProcAddr(VkInstance instance, const char* name) {
  if (strcmp(name, "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR")) {
    return REAL(vkGetInstanceProcAddr)(instance, name);
  }
  return reinterpret_cast<PFN_vkVoidFunction>(MatrixShapes);
}

VkResult vkEnumerateDeviceExtensionProperties(VkPhysicalDevice device, const char*, uint32_t* count,
                                              VkExtensionProperties* extensions) {
  *count = 0;
  for (const char* name : {"VK_KHR_cooperative_matrix", "VK_EXT_memory_budget"}) {
    if (!Of(device).Number(name)) continue;
    if (extensions) strcpy(extensions[*count].extensionName, name);
    *count += 1;
  }
  for (auto [setting, name] : {std::pair{"pciBus", "VK_EXT_pci_bus_info"},
                               std::pair{"activeComputeUnitCount", "VK_AMD_shader_core_properties2"}}) {
    if (!Of(device).Has(setting)) continue;
    if (extensions) strcpy(extensions[*count].extensionName, name);
    *count += 1;
  }
  return VK_SUCCESS;
}

void vkGetPhysicalDeviceProperties(VkPhysicalDevice device, VkPhysicalDeviceProperties* p) {
  Fake& fake = Of(device);
  REAL(vkGetPhysicalDeviceProperties)(Real(device), p);
  if (fake.Has("name")) snprintf(p->deviceName, sizeof p->deviceName, "%s", fake.settings.at("name").c_str());
  if (fake.Is("type", "discrete")) p->deviceType = VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU;
  if (fake.Is("type", "integrated")) p->deviceType = VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU;
  if (fake.Has("minor")) p->apiVersion = VK_MAKE_API_VERSION(0, 1, fake.Number("minor"), 0);
  SET(p->limits, maxComputeSharedMemorySize), SET(p->limits, maxComputeWorkGroupInvocations);
  SET(p->limits, maxMemoryAllocationCount), SET(*p, driverVersion), SET(*p, vendorID);
  for (auto& most : p->limits.maxComputeWorkGroupCount) most = fake.Number("maxComputeWorkGroupCount", most);
  p->limits.nonCoherentAtomSize = kAtom;
}

void vkGetPhysicalDeviceProperties2(VkPhysicalDevice device, VkPhysicalDeviceProperties2* chain) {
  Fake& fake = Of(device);
  REAL(vkGetPhysicalDeviceProperties2)(Real(device), chain);
  vkGetPhysicalDeviceProperties(device, &chain->properties);
  if (auto* p = FIND(Vulkan11Properties, chain, VULKAN_1_1_PROPERTIES)) {
    SET(*p, maxMemoryAllocationSize);
    if (fake.Has("uuid")) memset(p->deviceUUID, fake.Number("uuid"), VK_UUID_SIZE);
    if (!fake.Number("subgroupShuffle")) p->subgroupSupportedOperations &= ~VK_SUBGROUP_FEATURE_SHUFFLE_BIT;
  }
  if (auto* p = FIND(PCIBusInfoPropertiesEXT, chain, PCI_BUS_INFO_PROPERTIES_EXT)) SET(*p, pciBus);
  if (auto* p = FIND(ShaderCoreProperties2AMD, chain, SHADER_CORE_PROPERTIES_2_AMD)) {
    SET(*p, activeComputeUnitCount);
  }
  if (auto* p = FIND(Vulkan12Properties, chain, VULKAN_1_2_PROPERTIES)) {
    SET(*p, shaderSignedZeroInfNanPreserveFloat32);
  }
  if (auto* p = FIND(Vulkan13Properties, chain, VULKAN_1_3_PROPERTIES)) {
    SET(*p, minSubgroupSize), SET(*p, maxSubgroupSize), SET(*p, maxComputeWorkgroupSubgroups);
    SET(*p, maxBufferSize);
  }
}

void vkGetPhysicalDeviceFeatures2(VkPhysicalDevice device, VkPhysicalDeviceFeatures2* chain) {
  REAL(vkGetPhysicalDeviceFeatures2)(Real(device), chain);
  EachFeature(chain, [&](const char* name, VkBool32& has) { has = has && Of(device).Number(name); });
}

void vkGetPhysicalDeviceQueueFamilyProperties(VkPhysicalDevice device, uint32_t* count,
                                              VkQueueFamilyProperties* families) {
  REAL(vkGetPhysicalDeviceQueueFamilyProperties)(Real(device), count, families);
}

void vkGetPhysicalDeviceMemoryProperties(VkPhysicalDevice device, VkPhysicalDeviceMemoryProperties* p) {
  Fake& fake = Of(device);
  *p = {3, {{kTypes[0], 1}, {kTypes[1], 0}, {kTypes[2], 0}}, 2};
  if (!fake.Number("coherent"))
    p->memoryTypes[kCachedType].propertyFlags ^= VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
  p->memoryHeaps[0] = {1ul << 42, 0};
  p->memoryHeaps[1] = {fake.Number("memory", kHeapBytes), VK_MEMORY_HEAP_DEVICE_LOCAL_BIT};
}

void vkGetPhysicalDeviceMemoryProperties2(VkPhysicalDevice device, VkPhysicalDeviceMemoryProperties2* chain) {
  LOCK;
  vkGetPhysicalDeviceMemoryProperties(device, &chain->memoryProperties);
  if (auto* p = FIND(MemoryBudgetPropertiesEXT, chain, MEMORY_BUDGET_PROPERTIES_EXT)) {
    Expect(Of(device).Number("VK_EXT_memory_budget"), "extension");
    for (int i : {0, 1}) p->heapBudget[i] = chain->memoryProperties.memoryHeaps[i].size;
    p->heapUsage[1] = Of(device).bytes;
  }
}

VkResult vkCreateDevice(VkPhysicalDevice device, const VkDeviceCreateInfo* info, const VkAllocationCallbacks*,
                        VkDevice* made) {
  LOCK;
  Fake& fake = Of(device);
  if (fake.Number("broken", 0)) return VK_ERROR_INITIALIZATION_FAILED;
  EachFeature(info->pNext, [&](const char* name, VkBool32 on) {
    Expect(!on || fake.Number(name), name);
    Count(name, on);
  });
  for (uint32_t i = 0; i < info->enabledExtensionCount; ++i) {
    Expect(fake.Number(info->ppEnabledExtensionNames[i]), "extension");
  }
  VkResult result = REAL(vkCreateDevice)(Real(device), info, nullptr, made);
  if (result == VK_SUCCESS) all.logical[*reinterpret_cast<void**>(*made)] = &fake;
  return result;
}

// Memory.

void vkGetBufferMemoryRequirements(VkDevice device, VkBuffer buffer, VkMemoryRequirements* needs) {
  REAL(vkGetBufferMemoryRequirements)(device, buffer, needs);
  needs->memoryTypeBits = 7;
}

VkResult vkAllocateMemory(VkDevice device, const VkMemoryAllocateInfo* info, const VkAllocationCallbacks*,
                          VkDeviceMemory* made) {
  LOCK;
  Fake& fake = Of(device);
  uint64_t size = info->allocationSize, type = info->memoryTypeIndex;
  Expect(size <= fake.Number("maxMemoryAllocationSize"), "size");
  Expect(fake.allocations < fake.Number("maxMemoryAllocationCount"), "number of allocations");
  if (type == 0 && fake.bytes + size > fake.Number("memory", kHeapBytes))
    return VK_ERROR_OUT_OF_DEVICE_MEMORY;
  VkMemoryAllocateInfo real = *info;
  real.memoryTypeIndex = 0;
  if (VkResult result = REAL(vkAllocateMemory)(device, &real, nullptr, made)) return result;
  all.memory[*made] = {size, type, type != kCachedType || fake.Number("coherent")};
  fake.allocations += 1, fake.bytes += type == 0 ? size : 0;
  Count("allocations"), Count(kTypeBytes[type], size);
  return VK_SUCCESS;
}

void vkFreeMemory(VkDevice device, VkDeviceMemory handle, const VkAllocationCallbacks*) {
  LOCK;
  if (!handle) return;
  auto memory = all.memory.extract(handle);
  uint64_t size = memory.mapped().size, type = memory.mapped().type;
  Of(device).allocations -= 1, Of(device).bytes -= type == 0 ? size : 0;
  Count("allocations", -1), Count(kTypeBytes[type], -size);
  REAL(vkFreeMemory)(device, handle, nullptr);
}

VkResult vkMapMemory(VkDevice device, VkDeviceMemory handle, VkDeviceSize offset, VkDeviceSize size,
                     VkMemoryMapFlags flags, void** mapped) {
  LOCK;
  Memory& memory = all.memory.at(handle);
  Expect(memory.type != 0 && offset == 0, "mapping");
  VkResult result = REAL(vkMapMemory)(device, handle, offset, size, flags, mapped);
  if (memory.coherent) return result;
  memory.real = static_cast<char*>(*mapped);
  memory.shadow.assign(memory.size, 0x55);
  *mapped = memory.shadow.data();
  return result;
}

VkResult vkFlushMappedMemoryRanges(VkDevice, uint32_t count, const VkMappedMemoryRange* ranges) {
  return Synchronize(count, ranges, true);
}

VkResult vkInvalidateMappedMemoryRanges(VkDevice, uint32_t count, const VkMappedMemoryRange* ranges) {
  return Synchronize(count, ranges, false);
}

// Work.

VkResult vkCreatePipelineCache(VkDevice device, const VkPipelineCacheCreateInfo* info,
                               const VkAllocationCallbacks*, VkPipelineCache* made) {
  Count("cache_bytes", info->initialDataSize);
  return REAL(vkCreatePipelineCache)(device, info, nullptr, made);
}

VkResult vkCreateComputePipelines(VkDevice device, VkPipelineCache cache, uint32_t count,
                                  const VkComputePipelineCreateInfo* info, const VkAllocationCallbacks*,
                                  VkPipeline* made) {
  auto* pin = Find<VkPipelineShaderStageRequiredSubgroupSizeCreateInfo>(
      info->stage.pNext, VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_REQUIRED_SUBGROUP_SIZE_CREATE_INFO);
  Count("pipelines"), Count("pinned_lanes", pin ? pin->requiredSubgroupSize : 0);
  Count("full_subgroups", info->stage.flags == VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT);
  return REAL(vkCreateComputePipelines)(device, cache, count, info, nullptr, made);
}

void vkCmdDispatch(VkCommandBuffer commands, uint32_t x, uint32_t y, uint32_t z) {
  for (uint32_t side : {x, y, z}) Expect(side <= Of(commands).Number("maxComputeWorkGroupCount"), "grid");
  Count("dispatches");
  REAL(vkCmdDispatch)(commands, x, y, z);
}

void vkCmdPipelineBarrier(VkCommandBuffer commands, VkPipelineStageFlags after, VkPipelineStageFlags before,
                          VkDependencyFlags flags, uint32_t a, const VkMemoryBarrier* memory, uint32_t b,
                          const VkBufferMemoryBarrier* buffers, uint32_t c,
                          const VkImageMemoryBarrier* images) {
  Count(before & VK_PIPELINE_STAGE_HOST_BIT ? "host_barriers" : "barriers");
  if (!Of(commands).Number("barriers")) return;
  REAL(vkCmdPipelineBarrier)(commands, after, before, flags, a, memory, b, buffers, c, images);
}

VkResult vkQueueSubmit(VkQueue queue, uint32_t count, const VkSubmitInfo* work, VkFence fence) {
  Fake& fake = Of(queue);
  Count("submissions");
  bool told = fake.Has("lose_if") && !access(fake.settings.at("lose_if").c_str(), F_OK);
  if (++fake.submissions <= fake.Number("lose_after") && !told && !fake.lost) {
    return REAL(vkQueueSubmit)(queue, count, work, fence);
  }
  REAL(vkQueueWaitIdle)(queue);  // a lost device uses nothing any more
  fake.lost = true;
  return fake.Has("lose_in") ? VK_SUCCESS : VK_ERROR_DEVICE_LOST;
}

VkResult vkWaitSemaphores(VkDevice device, const VkSemaphoreWaitInfo* info, uint64_t timeout) {
  Count("waits");
  if (Of(device).lost && Of(device).Is("lose_in", "counter")) return VK_SUCCESS;
  return Of(device).lost ? VK_ERROR_DEVICE_LOST : REAL(vkWaitSemaphores)(device, info, timeout);
}

VkResult vkGetSemaphoreCounterValue(VkDevice device, VkSemaphore semaphore, uint64_t* value) {
  VkResult result = REAL(vkGetSemaphoreCounterValue)(device, semaphore, value);
  if (Of(device).lost && Of(device).Is("lose_in", "counter")) *value = UINT64_MAX;
  return result;
}
}
