// What a device says of itself, and the shim's entry into its context.

#include <dlfcn.h>
#include <string.h>

#include "quirks.h"

struct ibv_context_ops provider;

void *find_real(const char *name) {
  // Some functions also have a version 1.0, with other types. dlsym finds the current one only in recent glibc.
  void *function = dlvsym(RTLD_NEXT, name, "IBVERBS_1.1");
  if (!function) function = dlsym(RTLD_NEXT, name);
  if (!function) give_up("rdma-core has no %s", name);
  return function;
}

// libibverbs reads sysfs through a private copy of the path, so only the program sees the change.
EXPORTED struct ibv_device **ibv_get_device_list(int *count) {
  struct ibv_device **devices = REAL(ibv_get_device_list)(count);
  if (!devices || !quirk.numa_dir) return devices;
  for (struct ibv_device **device = devices; *device; device++) strcpy((*device)->ibdev_path, quirk.numa_dir);
  return devices;
}

// librdmacm opens its devices through here too.
EXPORTED struct ibv_context *ibv_open_device(struct ibv_device *device) {
  struct ibv_context *context = REAL(ibv_open_device)(device);
  if (!context) return NULL;
  if (!provider.post_send) provider = context->ops;
  if (provider.post_send != context->ops.post_send) give_up("%s is of a second provider", device->name);

  context->ops.alloc_mw = alloc_mw;
  context->ops.dealloc_mw = dealloc_mw;
  context->ops.poll_cq = poll_cq;
  context->ops.post_send = post_send;
  if (quirk.vectors != UNSET) context->num_comp_vectors = quirk.vectors;
  if (quirk.thread_domains != ABSENT) offer_thread_domains(context);
  return context;
}

EXPORTED int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attributes) {
  int error = REAL(ibv_query_device)(context, attributes);
  if (!error && quirk.vendor != UNSET) attributes->vendor_id = quirk.vendor;
  return error;
}
