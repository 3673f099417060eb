// The device's context, what it says about itself, and its protection domains and memory regions.

#include "native.h"

#include <errno.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>

// The header wraps these two functions in macros.
#undef ibv_query_port
#undef ibv_reg_mr

// Mellanox's, so that a program takes the path that it takes on a ConnectX.
enum { VENDOR_ID = 0x02c9 };

void native_fail(const char *message) {
    fprintf(stderr, "native device: %s\n", message);
    abort();
}

void *native_allocate(size_t bytes) {
    void *memory = calloc(1, bytes);
    if (!memory) {
        native_fail("out of memory");
    }
    return memory;
}

// Nothing would raise the event, so a worker that wants to sleep is told to use a timer.
static int refuse_notification(struct ibv_cq *cq, int solicited_only) {
    return EOPNOTSUPP;
}

static struct ibv_device device = {
    .node_type = IBV_NODE_CA,
    .transport_type = IBV_TRANSPORT_IB,
    .name = "native0",
    .dev_name = "native0",
    .dev_path = "/nonexistent/native0",
    .ibdev_path = "/nonexistent/native0",
};

// `abi_compat` and `ops.alloc_mw` stay null: there are no extended verbs, and no memory windows.
static struct ibv_context context = {
    .device = &device,
    .ops.post_send = native_post_send,
    .ops.post_recv = native_post_recv,
    .ops.poll_cq = native_poll_cq,
    .ops.req_notify_cq = refuse_notification,
    .cmd_fd = -1,
    .num_comp_vectors = 1,
    .mutex = PTHREAD_MUTEX_INITIALIZER,
};

// A program waits on this descriptor for asynchronous events. It never becomes readable.
static void open_event_descriptor(void) {
    context.async_fd = eventfd(0, EFD_CLOEXEC);
    if (context.async_fd < 0) {
        native_fail("no descriptor is left for asynchronous events");
    }
}

struct ibv_context *native_context(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, open_event_descriptor);
    return &context;
}

enum ibv_fork_status ibv_is_fork_initialized(void) {
    return IBV_FORK_UNNEEDED;
}

int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event) {
    errno = EAGAIN;
    return -1;
}

// The depths for READs stay 0.
int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attributes) {
    *attributes = (struct ibv_device_attr){
        .fw_ver = "0.0.0-native",
        .vendor_id = VENDOR_ID,
        .max_mr_size = UINT64_MAX,
        .page_size_cap = 4096,
        .max_qp = INT32_MAX,
        .max_qp_wr = MAX_QUEUE_ENTRIES,
        .max_sge = 1,
        .max_cq = INT32_MAX,
        .max_cqe = MAX_QUEUE_ENTRIES,
        .max_mr = INT32_MAX,
        .max_pd = INT32_MAX,
        .phys_port_cnt = 1,
    };
    return 0;
}

int ibv_query_port(struct ibv_context *context, uint8_t port,
                   struct _compat_ibv_port_attr *attributes) {
    const struct ibv_port_attr all = {
        .state = IBV_PORT_ACTIVE,
        .max_mtu = IBV_MTU_4096,
        .active_mtu = IBV_MTU_4096,
        .link_layer = IBV_LINK_LAYER_ETHERNET,
        // spinrpc reads this as the longest READ or WRITE, and at 0 sends loans as messages.
        .max_msg_sz = 0,
    };
    if (port != 1) {
        return EINVAL;
    }
    // The caller's struct may be the older one, which ends before this field.
    memcpy(attributes, &all, offsetof(struct ibv_port_attr, port_cap_flags2));
    return 0;
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context) {
    struct ibv_pd *domain = native_allocate(sizeof *domain);
    domain->context = context;
    return domain;
}

int ibv_dealloc_pd(struct ibv_pd *domain) {
    free(domain);
    return 0;
}

// Nothing is pinned and no key is checked, so every access flag is accepted.
struct ibv_mr *ibv_reg_mr(struct ibv_pd *domain, void *address, size_t length, int access) {
    struct ibv_mr *region = native_allocate(sizeof *region);
    *region = (struct ibv_mr){
        .context = domain->context,
        .pd = domain,
        .addr = address,
        .length = length,
        .lkey = 1,
        .rkey = 1,
    };
    return region;
}

// The header's `ibv_reg_mr` calls this for an optional flag, such as IBV_ACCESS_RELAXED_ORDERING.
struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *domain, void *address, size_t length, uint64_t iova,
                                unsigned int access) {
    if (iova != (uintptr_t)address) {
        errno = EOPNOTSUPP;
        return NULL;
    }
    return ibv_reg_mr(domain, address, length, (int)access);
}

int ibv_dereg_mr(struct ibv_mr *region) {
    free(region);
    return 0;
}
