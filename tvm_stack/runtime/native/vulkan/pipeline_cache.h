// The driver's compiled shaders, kept on disk. Trouble with the file costs time, and nothing else.
#pragma once
#include <sys/stat.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <mutex>

#include "device.h"

namespace vulkan {

class PipelineCache {
 public:
  explicit PipelineCache(Device& device) : device_(device), path_(Path(device.properties)) {
    std::string data = Read();
    VkPipelineCacheCreateInfo info{VK_STRUCTURE_TYPE_PIPELINE_CACHE_CREATE_INFO, nullptr, 0, data.size(),
                                   data.data()};
    if (vkCreatePipelineCache(device.handle, &info, nullptr, &handle) < 0) handle = VK_NULL_HANDLE;
    saved_ = Checksum(data);
  }

  void NotePipeline() { changed_ = true; }

  void Save() {
    if (!handle || path_.empty() || !changed_.exchange(false)) return;
    std::lock_guard lock(mutex_);
    size_t size;
    if (vkGetPipelineCacheData(device_.handle, handle, &size, nullptr) != VK_SUCCESS) return;
    if (size > kMostBytes) {  // nothing can be dropped from it, so the next process starts anew
      unlink(path_.c_str());
      return;
    }
    std::string data(size, 0);
    if (vkGetPipelineCacheData(device_.handle, handle, &size, data.data()) != VK_SUCCESS) return;
    data.resize(size);
    uint64_t sum = Checksum(data);
    if (sum != saved_ && Write(data.append(reinterpret_cast<char*>(&sum), sizeof sum))) saved_ = sum;
  }

  VkPipelineCache handle;

 private:
  static constexpr size_t kMostBytes = 256 << 20;

  static std::string Path(const VkPhysicalDeviceProperties& device) {
    const char *cache = getenv("XDG_CACHE_HOME"), *home = getenv("HOME");
    std::string root = cache && *cache ? cache : home && *home ? std::string(home) + "/.cache" : "";
    if (root.empty()) return "";
    char name[64];
    int at = snprintf(name, sizeof name, "%x-%x-%x-", device.vendorID, device.deviceID, device.driverVersion);
    for (uint8_t byte : device.pipelineCacheUUID) at += snprintf(name + at, 3, "%02x", byte);
    return root + "/tvmstack/vulkan/" + name;
  }

  // FNV-1a, over the name too. Drivers check only the header, and may crash on damage after it.
  uint64_t Checksum(const std::string& data) const {
    uint64_t sum = 0xcbf29ce484222325;
    for (uint8_t byte : path_.substr(path_.rfind('/') + 1)) sum = (sum ^ byte) * 0x100000001b3;
    for (uint8_t byte : data) sum = (sum ^ byte) * 0x100000001b3;
    return sum;
  }

  // The file is the driver's data, then its checksum.
  std::string Read() const {
    FILE* file = fopen(path_.c_str(), "rbe");
    if (!file) return "";
    std::string data;
    char part[16384];
    for (size_t n; data.size() <= kMostBytes && (n = fread(part, 1, sizeof part, file));)
      data.append(part, n);
    fclose(file);
    uint64_t sum;
    if (data.size() < sizeof sum) return "";
    memcpy(&sum, data.data() + data.size() - sizeof sum, sizeof sum);
    data.resize(data.size() - sizeof sum);
    return sum == Checksum(data) ? data : "";
  }

  bool Write(const std::string& data) const {
    for (size_t end = 0; (end = path_.find('/', end + 1)) != path_.npos;)
      mkdir(path_.substr(0, end).c_str(), 0777);
    std::string part = path_ + ".XXXXXX";
    int file = mkstemp(part.data());
    if (file < 0) return false;
    bool whole = write(file, data.data(), data.size()) == static_cast<ssize_t>(data.size());
    bool done = !close(file) && whole && !rename(part.c_str(), path_.c_str());
    if (!done) unlink(part.c_str());
    return done;
  }

  Device& device_;
  std::string path_;  // empty for a user with no home folder
  std::mutex mutex_;
  std::atomic<bool> changed_ = false;
  uint64_t saved_;
};

}  // namespace vulkan
