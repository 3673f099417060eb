// Posting and polling: the only part of the device that a benchmark times.
//
// A post copies each SEND into the next slot of the wire, inline or not, and the send is then
// complete. The receiver's poll copies the packet on into its oldest receive. No packet is ever
// lost: the process aborts if a poll finds one with no receive posted, or if a send would overwrite
// one.

#include "native.h"

#include <errno.h>
#include <string.h>

// Finds how far the sender may go on. Returns false if the queue pair is not connected.
static __attribute__((cold)) bool renew_send_limit(struct queue_pair *pair) {
    if (!pair->out) {
        return false;
    }
    pair->send_limit = atomic_load_explicit(&pair->out->taken, memory_order_acquire) + WIRE_SLOTS;
    if (pair->sent == pair->send_limit) {
        native_fail("receiver not ready: more packets are under way than the peer has receives");
    }
    return true;
}

// The header that hands the next slot to the receiver, with `length` bytes in it.
static inline uint32_t next_header(struct queue_pair *pair, uint32_t length) {
    return length << 16 | (uint16_t)++pair->sent;
}

// Puts one SEND on the wire. Returns 0, or an error number.
static inline int send_packet(struct queue_pair *pair, const struct ibv_send_wr *request) {
    if ((uint32_t)request->num_sge > pair->limits.max_send_sge) {
        return EINVAL;
    }
    if (pair->sent == pair->send_limit && !renew_send_limit(pair)) {
        return EINVAL;
    }
    struct slot *slot = &pair->out->slots[pair->sent % WIRE_SLOTS];
    bool is_inline = request->send_flags & IBV_SEND_INLINE;
    uint32_t capacity = is_inline ? pair->limits.max_inline_data : MAX_PACKET_BYTES;
    uint32_t length = 0;
    for (int index = 0; index < request->num_sge; index++) {
        const struct ibv_sge *segment = &request->sg_list[index];
        if (segment->length > capacity - length) {
            return is_inline ? EINVAL : EMSGSIZE;
        }
        memcpy(slot->bytes + length, (const void *)(uintptr_t)segment->addr, segment->length);
        length += segment->length;
    }
    atomic_store_explicit(&slot->header, next_header(pair, length), memory_order_release);
    return 0;
}

static inline void complete_send(struct completion_queue *queue, uint64_t id) {
    if (queue->head - queue->tail > queue->mask) {
        native_fail("a completion queue has overrun");
    }
    queue->sends[queue->head++ & queue->mask] = id;
}

static __attribute__((noinline)) int post_any(struct queue_pair *pair, struct ibv_send_wr *request,
                                              struct ibv_send_wr **bad) {
    for (; request; request = request->next) {
        int error = 0;
        if (request->opcode == IBV_WR_SEND) {
            error = send_packet(pair, request);
        } else if (request->opcode != IBV_WR_RDMA_WRITE || request->num_sge != 0) {
            // An empty WRITE is spinrpc's probe of the peer's device, and always succeeds.
            error = EOPNOTSUPP;
        }
        if (error) {
            *bad = request;
            return error;
        }
        if (request->send_flags & IBV_SEND_SIGNALED || pair->signals_all) {
            complete_send((struct completion_queue *)pair->verbs.send_cq, request->wr_id);
        }
    }
    return 0;
}

// A lone, short, unsignalled SEND needs no loop, and so keeps its values in registers.
int native_post_send(struct ibv_qp *qp, struct ibv_send_wr *request, struct ibv_send_wr **bad) {
    struct queue_pair *pair = (struct queue_pair *)qp;
    if (request->next || request->opcode != IBV_WR_SEND || request->num_sge != 1 ||
        request->sg_list->length > pair->limits.max_inline_data ||
        request->send_flags & IBV_SEND_SIGNALED || pair->signals_all ||
        pair->sent == pair->send_limit) {
        return post_any(pair, request, bad);
    }
    const struct ibv_sge *segment = request->sg_list;
    struct slot *slot = &pair->out->slots[pair->sent % WIRE_SLOTS];
    uint32_t header = next_header(pair, segment->length);
    memcpy(slot->bytes, (const void *)(uintptr_t)segment->addr, segment->length);
    atomic_store_explicit(&slot->header, header, memory_order_release);
    return 0;
}

int native_post_recv(struct ibv_qp *qp, struct ibv_recv_wr *request, struct ibv_recv_wr **bad) {
    struct queue_pair *pair = (struct queue_pair *)qp;
    for (; request; request = request->next) {
        if (request->num_sge != 1 || pair->posted - pair->received == pair->limits.max_recv_wr) {
            *bad = request;
            return request->num_sge != 1 ? EINVAL : ENOMEM;
        }
        pair->receives[pair->posted++ % WIRE_SLOTS] = (struct receive){
            .id = request->wr_id,
            .buffer = (void *)(uintptr_t)request->sg_list->addr,
            .capacity = request->sg_list->length,
        };
    }
    return 0;
}

// Moves the next packet, if it has arrived, into the oldest receive. Returns whether it had.
static inline bool receive_packet(struct queue_pair *pair, struct ibv_wc *completion) {
    struct slot *slot = &pair->in->slots[pair->received % WIRE_SLOTS];
    uint32_t header = atomic_load_explicit(&slot->header, memory_order_acquire);
    if ((uint16_t)header != (uint16_t)(pair->received + 1)) {
        return false;
    }
    if (pair->received == pair->posted) {
        native_fail("receiver not ready: a packet has arrived, and no receive is posted");
    }
    const struct receive *receive = &pair->receives[pair->received++ % WIRE_SLOTS];
    uint32_t length = header >> 16;
    *completion = (struct ibv_wc){
        .wr_id = receive->id,
        .opcode = IBV_WC_RECV,
        .byte_len = length,
        .qp_num = pair->verbs.qp_num,
    };
    if (length <= receive->capacity) {
        memcpy(receive->buffer, slot->bytes, length);
    } else {
        completion->status = IBV_WC_LOC_LEN_ERR;
    }
    atomic_store_explicit(&pair->in->taken, pair->received, memory_order_release);
    return true;
}

int native_poll_cq(struct ibv_cq *cq, int limit, struct ibv_wc *completions) {
    struct completion_queue *queue = (struct completion_queue *)cq;
    int count = 0;
    pthread_spin_lock(&queue->lock);
    while (count < limit && queue->tail != queue->head) {
        uint64_t id = queue->sends[queue->tail++ & queue->mask];
        completions[count++] = (struct ibv_wc){.wr_id = id, .opcode = IBV_WC_SEND};
    }
    for (struct queue_pair *pair = queue->queue_pairs; pair; pair = pair->next) {
        while (count < limit && receive_packet(pair, &completions[count])) {
            count++;
        }
    }
    pthread_spin_unlock(&queue->lock);
    return count;
}
