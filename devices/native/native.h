// The native device: a stand-in for libibverbs and librdmacm that runs at the speed of the host.
//
// `scripts/native-device` preloads it, so an unchanged program on the feature `verbs` runs its real
// verbs code without a NIC or an emulator. A SEND is a copy into shared memory, and a poll is a
// copy out of it. Times on this device are software overhead, and are not RDMA times.
//
//   device.c     the context, its attributes, and memory regions
//   queues.c     creating and destroying completion queues and queue pairs
//   data_path.c  posting and polling
//   cm.c         listening and connecting, over Unix sockets
//
// It has no READ, WRITE or memory windows, checks no keys, flushes no requests, and raises no
// completion events. One thread at a time may post to and poll a completion queue and its queue
// pairs, and one at a time may use an event channel and its ids.
//
// Each object starts with the public struct that the program sees, so a pointer to one is a pointer
// to the other.

#pragma once

#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

enum {
    // The packets that one direction of a wire holds, and so the most receives of a queue pair.
    WIRE_SLOTS = 64,
    // The longest SEND: spinrpc's default slot fits.
    MAX_PACKET_BYTES = 8192,
    // About what a ConnectX allows.
    MAX_INLINE_BYTES = 828,
    MAX_SEND_SEGMENTS = 4,
    MAX_QUEUE_ENTRIES = 1 << 20,
    CACHE_LINE_BYTES = 64,
};

// One packet. The header has 4 bytes, so a packet of 60 takes one cache line, as it does on `shm`.
struct slot {
    // The low half counts the packets sent, this one included, and the high half is the length.
    // The sender writes it last.
    _Alignas(CACHE_LINE_BYTES) _Atomic uint32_t header;
    char bytes[MAX_PACKET_BYTES];
};

// One direction of a wire.
struct ring {
    // How many packets the receiver has copied out. The sender reads it about once in a lap.
    _Alignas(CACHE_LINE_BYTES) _Atomic uint32_t taken;
    struct slot slots[WIRE_SLOTS];
};

// The memory that the two ends of a connection share.
struct wire {
    struct ring to_server;
    struct ring to_client;
};

struct receive {
    uint64_t id;
    void *buffer;
    uint32_t capacity;
};

// The counters run freely, and wrap.
struct queue_pair {
    struct ibv_qp verbs;
    struct ibv_qp_cap limits;
    bool signals_all;
    // These three are null until the queue pair is connected.
    struct wire *wire;
    struct ring *in;
    struct ring *out;
    uint32_t sent;
    // The value of `sent` at which the ring may be full.
    uint32_t send_limit;
    // Receives that have been posted, and those of them that are complete.
    uint32_t posted;
    uint32_t received;
    // The next connected queue pair that receives on the same completion queue.
    struct queue_pair *next;
    struct receive receives[WIRE_SLOTS];
};

// A completion queue stores only the completions of sends. A poll finds those of receives by
// looking at the wire of each queue pair.
struct completion_queue {
    struct ibv_cq verbs;
    // Guards the list of queue pairs, which the thread that connects changes while another polls.
    pthread_spinlock_t lock;
    struct queue_pair *queue_pairs;
    uint32_t head;
    uint32_t tail;
    // The capacity of `sends`, which is a power of two, less one.
    uint32_t mask;
    uint64_t sends[];
};

#pragma GCC visibility push(hidden)

// The one context, which is never closed.
struct ibv_context *native_context(void);

// Reports a fault of the program that a test must not miss, and aborts.
_Noreturn void native_fail(const char *message) __attribute__((cold));

// Allocates zeroed memory, or aborts.
void *native_allocate(size_t bytes);

// Connects a queue pair to one end of the wire in `wire_fd`. Returns 0, or -1 and sets `errno`.
int native_attach(struct ibv_qp *qp, int wire_fd, bool is_server);

// The `instructions` bench leaves out the cost of each function whose name starts with `native_`.
int native_post_send(struct ibv_qp *qp, struct ibv_send_wr *request, struct ibv_send_wr **bad);
int native_post_recv(struct ibv_qp *qp, struct ibv_recv_wr *request, struct ibv_recv_wr **bad);
int native_poll_cq(struct ibv_cq *cq, int limit, struct ibv_wc *completions);

#pragma GCC visibility pop
