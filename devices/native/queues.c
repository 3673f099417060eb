// Creates, connects and destroys completion queues and queue pairs.

#include "native.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <unistd.h>

// A completion channel's descriptor never becomes readable.
struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context) {
    int fd = eventfd(0, EFD_CLOEXEC);
    if (fd < 0) {
        return NULL;
    }
    struct ibv_comp_channel *channel = native_allocate(sizeof *channel);
    channel->context = context;
    channel->fd = fd;
    return channel;
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *channel) {
    close(channel->fd);
    free(channel);
    return 0;
}

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **cq_context) {
    errno = EAGAIN;
    return -1;
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int entries, void *cq_context,
                             struct ibv_comp_channel *channel, int vector) {
    if (entries < 1 || entries > MAX_QUEUE_ENTRIES || vector < 0 ||
        vector >= context->num_comp_vectors) {
        errno = EINVAL;
        return NULL;
    }
    int capacity = 1;
    while (capacity < entries) {
        capacity *= 2;
    }
    struct completion_queue *queue =
        native_allocate(sizeof *queue + capacity * sizeof queue->sends[0]);
    queue->verbs.context = context;
    queue->verbs.channel = channel;
    queue->verbs.cq_context = cq_context;
    queue->verbs.cqe = capacity;
    queue->mask = capacity - 1;
    pthread_spin_init(&queue->lock, PTHREAD_PROCESS_PRIVATE);
    return &queue->verbs;
}

int ibv_destroy_cq(struct ibv_cq *cq) {
    struct completion_queue *queue = (struct completion_queue *)cq;
    if (queue->queue_pairs) {
        return EBUSY;
    }
    pthread_spin_destroy(&queue->lock);
    free(queue);
    return 0;
}

static bool is_supported(const struct ibv_qp_init_attr *attributes) {
    const struct ibv_qp_cap *limits = &attributes->cap;
    if (limits->max_recv_wr > WIRE_SLOTS) {
        fprintf(stderr, "native device: a queue pair has at most %d receives; lower the window\n",
                WIRE_SLOTS);
        return false;
    }
    return attributes->qp_type == IBV_QPT_RC && attributes->send_cq && attributes->recv_cq &&
           !attributes->srq && limits->max_inline_data <= MAX_INLINE_BYTES &&
           limits->max_send_sge <= MAX_SEND_SEGMENTS && limits->max_recv_sge <= 1;
}

int rdma_create_qp(struct rdma_cm_id *id, struct ibv_pd *domain,
                   struct ibv_qp_init_attr *attributes) {
    static _Atomic uint32_t last_number;
    if (id->qp || !is_supported(attributes)) {
        errno = EINVAL;
        return -1;
    }
    struct queue_pair *pair = native_allocate(sizeof *pair);
    pair->verbs.context = id->verbs;
    pair->verbs.qp_context = attributes->qp_context;
    pair->verbs.pd = domain;
    pair->verbs.send_cq = attributes->send_cq;
    pair->verbs.recv_cq = attributes->recv_cq;
    pair->verbs.qp_num = ++last_number;
    pair->verbs.qp_type = IBV_QPT_RC;
    pair->verbs.state = IBV_QPS_INIT;
    pair->limits = attributes->cap;
    pair->signals_all = attributes->sq_sig_all;
    id->qp = &pair->verbs;
    return 0;
}

int native_attach(struct ibv_qp *qp, int wire_fd, bool is_server) {
    struct queue_pair *pair = (struct queue_pair *)qp;
    if (!pair || pair->wire) {
        errno = EINVAL;
        return -1;
    }
    struct wire *wire = mmap(NULL, sizeof *wire, PROT_READ | PROT_WRITE, MAP_SHARED, wire_fd, 0);
    if (wire == MAP_FAILED) {
        return -1;
    }
    struct completion_queue *queue = (struct completion_queue *)qp->recv_cq;
    pthread_spin_lock(&queue->lock);
    pair->wire = wire;
    pair->in = is_server ? &wire->to_server : &wire->to_client;
    pair->out = is_server ? &wire->to_client : &wire->to_server;
    pair->verbs.state = IBV_QPS_RTS;
    pair->next = queue->queue_pairs;
    queue->queue_pairs = pair;
    pthread_spin_unlock(&queue->lock);
    return 0;
}

// Only the state is recorded. A queue pair in the error state flushes nothing, since the device
// touches its buffers only during a post or a poll.
int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attributes, int mask) {
    if (mask & IBV_QP_STATE) {
        qp->state = attributes->qp_state;
    }
    return 0;
}

// The completions of its sends stay in the queue, as they do on some NICs.
int ibv_destroy_qp(struct ibv_qp *qp) {
    struct queue_pair *pair = (struct queue_pair *)qp;
    if (pair->wire) {
        struct completion_queue *queue = (struct completion_queue *)qp->recv_cq;
        pthread_spin_lock(&queue->lock);
        struct queue_pair **link = &queue->queue_pairs;
        while (*link != pair) {
            link = &(*link)->next;
        }
        *link = pair->next;
        pthread_spin_unlock(&queue->lock);
        munmap(pair->wire, sizeof *pair->wire);
    }
    free(pair);
    return 0;
}

void rdma_destroy_qp(struct rdma_cm_id *id) {
    ibv_destroy_qp(id->qp);
    id->qp = NULL;
}
