// vLLM reaches into this private header of oneDNN's to swap a buffer's address. No package ships
// the header, and the public call does the same.
#include "oneapi/dnnl/dnnl.h"

struct dnnl_memory_desc {
  dnnl_dims_t dims;
  struct {
    struct {
      dnnl_dims_t strides;
    } blocking;
  } format_desc;
};

namespace dnnl::impl {
struct memory_storage_t {
  void set_data_handle(void* address) {
    dnnl_memory_set_data_handle(reinterpret_cast<dnnl_memory_t>(this), address);
  }
};
}  // namespace dnnl::impl

struct dnnl_memory {
  dnnl::impl::memory_storage_t* memory_storage() {
    return reinterpret_cast<dnnl::impl::memory_storage_t*>(this);
  }
  // Every primitive is made for one fixed shape, so what vLLM writes here is never read.
  const dnnl_memory_desc* md() {
    static dnnl_memory_desc unused;
    return &unused;
  }
};
