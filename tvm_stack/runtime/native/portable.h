// Comes before every runtime's sources, to keep them off the newest symbols of glibc and libstdc++.
#include <cstdlib>
#include <exception>
#include <new>
#include <sstream>
#include <string>

#ifdef __GLIBC__
#ifdef __x86_64__
#define FIRST_VERSION(name) __asm__(".symver " #name "," #name "@GLIBC_2.2.5");
#elif defined(__aarch64__)
#define FIRST_VERSION(name) __asm__(".symver " #name "," #name "@GLIBC_2.17");
#else
#define FIRST_VERSION(name)
#endif
// glibc 2.34 moved these into libc and gave them new versions, with the same behaviour.
FIRST_VERSION(dlopen)
FIRST_VERSION(dlsym)
FIRST_VERSION(dlerror)
FIRST_VERSION(dlclose)
FIRST_VERSION(pthread_once)

extern "C" {
__attribute__((visibility("hidden"))) char __libc_single_threaded = 0;  // new in 2.32; 0 is always safe
}
#endif

#ifdef __GLIBCXX__
// Compiled in, as new releases export more of their members. Never do this for all templates: a private
// copy of a locale facet's id makes streams fail.
template class std::basic_string<char>;
template class std::basic_stringbuf<char>;
template class std::basic_ostringstream<char>;
template class std::basic_stringstream<char>;

// Calls that newer compilers add by themselves. The linker keeps these copies private.
namespace std {
[[gnu::weak]] void __throw_bad_array_new_length() { throw bad_array_new_length(); }  // GCC 11
[[gnu::weak]] void ios_base_library_init() {}                                        // GCC 13
}  // namespace std
extern "C" [[gnu::weak]] void __cxa_call_terminate(void*) noexcept { std::terminate(); }  // GCC 14
#endif
