// Completion queues, also as mlx5 makes them.
//
// A completion names its queue pair only by a number, which the device gives out again. So when a queue
// pair is destroyed, the shim empties its completion queues into lists of its own, and marks the
// entries with that number. Polls then take from the list first, which keeps the order.

#include <errno.h>
#include <infiniband/mlx5dv.h>
#include <stdlib.h>

#include "quirks.h"

// The size of a completion on mlx5, unless another is asked for.
#define USUAL_ENTRY_BYTES 64

// Creates a queue, or fails with `refusal` if that is an error number.
static struct ibv_cq *create(const char *call, struct ibv_context *context, const struct ibv_cq_init_attr_ex *wanted,
                             int entry_bytes, int refusal) {
  int entries = wanted->cqe, vector = wanted->comp_vector;
  REQUIRE(entries > 0, "%s: a queue of %d entries", call, entries);
  REQUIRE(0 <= vector && vector < context->num_comp_vectors, "%s: vector %d, and the device has %d", call, vector,
          context->num_comp_vectors);
  REQUIRE(!wanted->channel || wanted->channel->context == context, "%s: the channel is another context's", call);

  int real_vector = quirk.vectors == UNSET ? vector : 0;
  struct ibv_cq *queue = NULL;
  if (refusal) {
    errno = refusal;
  } else {
    queue = REAL(ibv_create_cq)(context, entries, wanted->cq_context, wanted->channel, real_vector);
  }
  log_line("create_cq entries=%d vector=%d cqe_size=%d%s%s", entries, vector, entry_bytes, queue ? "" : " result=",
           queue ? "" : result_of(queue));
  if (queue) pthread_mutex_init(&track(COMPLETION_QUEUE, queue)->queue.lock, NULL);
  return queue;
}

EXPORTED struct ibv_cq *ibv_create_cq(struct ibv_context *context, int entries, void *user_context,
                                      struct ibv_comp_channel *channel, int vector) {
  struct ibv_cq_init_attr_ex wanted = {
      .cqe = entries, .cq_context = user_context, .channel = channel, .comp_vector = vector};
  return create("ibv_create_cq", context, &wanted, USUAL_ENTRY_BYTES, 0);
}

EXPORTED bool mlx5dv_is_supported(struct ibv_device *device) {
  REQUIRE(device, "mlx5dv_is_supported: the device is null");
  return quirk.mlx5 != ABSENT;
}

// Checks what only mlx5 takes, against mlx5dv_create_cq(3), and returns the size of a completion.
static int check_mlx5_attributes(const char *call, const struct mlx5dv_cq_init_attr *attributes) {
  if (!attributes) return USUAL_ENTRY_BYTES;
  uint64_t mask = attributes->comp_mask;
  uint64_t known =
      MLX5DV_CQ_INIT_ATTR_MASK_COMPRESSED_CQE | MLX5DV_CQ_INIT_ATTR_MASK_FLAGS | MLX5DV_CQ_INIT_ATTR_MASK_CQE_SIZE;
  REQUIRE(!(mask & ~known), "%s: mlx5's comp_mask %#lx has unknown bits", call, mask);
  int entry_bytes = mask & MLX5DV_CQ_INIT_ATTR_MASK_CQE_SIZE ? attributes->cqe_size : USUAL_ENTRY_BYTES;
  REQUIRE(entry_bytes == 64 || entry_bytes == 128, "%s: cqe_size is %d, and must be 64 or 128", call, entry_bytes);

  if (mask & MLX5DV_CQ_INIT_ATTR_MASK_COMPRESSED_CQE) {
    unsigned format = attributes->cqe_comp_res_format;
    unsigned formats = MLX5DV_CQE_RES_FORMAT_HASH | MLX5DV_CQE_RES_FORMAT_CSUM | MLX5DV_CQE_RES_FORMAT_CSUM_STRIDX;
    REQUIRE(format && !(format & ~formats), "%s: there is no compression format %#x", call, format);
  }
  if (mask & MLX5DV_CQ_INIT_ATTR_MASK_FLAGS) {
    REQUIRE(!(attributes->flags & ~MLX5DV_CQ_INIT_ATTR_FLAGS_CQE_PAD), "%s: mlx5's flags %#x have unknown bits", call,
            attributes->flags);
    REQUIRE(!attributes->flags || entry_bytes == 128, "%s: CQE_PAD needs a cqe_size of 128", call);
  }
  return entry_bytes;
}

// The result is an ordinary queue. It works through ibv_cq_ex_to_cq, and has no ibv_start_poll.
EXPORTED struct ibv_cq_ex *mlx5dv_create_cq(struct ibv_context *context, struct ibv_cq_init_attr_ex *wanted,
                                            struct mlx5dv_cq_init_attr *mlx5_attributes) {
  const char *call = "mlx5dv_create_cq";
  REQUIRE(quirk.mlx5 != ABSENT, "%s: mlx5dv_is_supported is false for the device", call);
  REQUIRE(wanted, "%s: the attributes are null", call);
  uint32_t mask = wanted->comp_mask;
  REQUIRE(!(mask & ~(IBV_CQ_INIT_ATTR_MASK_FLAGS | IBV_CQ_INIT_ATTR_MASK_PD)), "%s: comp_mask %#x has unknown bits",
          call, mask);
  REQUIRE(!(wanted->wc_flags & ~(uint64_t)IBV_CREATE_CQ_SUP_WC_FLAGS), "%s: wc_flags %#lx have unknown bits", call,
          wanted->wc_flags);
  uint32_t flags = mask & IBV_CQ_INIT_ATTR_MASK_FLAGS ? wanted->flags : 0;
  REQUIRE(!(flags & ~(IBV_CREATE_CQ_ATTR_SINGLE_THREADED | IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN)),
          "%s: flags %#x have unknown bits", call, flags);
  struct object *domain = mask & IBV_CQ_INIT_ATTR_MASK_PD ? find_live(PARENT_DOMAIN, wanted->parent_domain, call) : NULL;

  int entry_bytes = check_mlx5_attributes(call, mlx5_attributes);
  struct ibv_cq *queue = create(call, context, wanted, entry_bytes, quirk.mlx5 == FAILS ? EOPNOTSUPP : 0);
  if (queue) depend_on(find(COMPLETION_QUEUE, queue), domain);
  return (struct ibv_cq_ex *)queue;
}

// Removes the oldest completion that is held for `record`. There must be one.
static struct held_completion take_held(struct object *record) {
  struct held_completion oldest = *record->queue.held;
  free(record->queue.held);
  record->queue.held = oldest.next;
  return oldest;
}

EXPORTED int ibv_destroy_cq(struct ibv_cq *queue) {
  struct object *record = find_live(COMPLETION_QUEUE, queue, "ibv_destroy_cq");
  while (record->queue.held) take_held(record);
  untrack(record, "ibv_destroy_cq");
  return REAL(ibv_destroy_cq)(queue);
}

unsigned mark_unpolled(struct object *record, uint32_t queue_pair_number) {
  struct held_completion **end = &record->queue.held;
  while (*end) end = &(*end)->next;
  for (struct ibv_wc completion; provider.poll_cq(record->handle, 1, &completion) == 1; end = &(*end)->next) {
    *end = allocate(sizeof **end);
    (*end)->completion = completion;
  }

  unsigned count = 0;
  for (struct held_completion *held = record->queue.held; held; held = held->next) {
    if (held->completion.qp_num != queue_pair_number || held->has_lost_its_queue_pair) continue;
    held->has_lost_its_queue_pair = true;
    count++;
  }
  return count;
}

int poll_cq(struct ibv_cq *queue, int limit, struct ibv_wc *completions) {
  struct object *record = find_live(COMPLETION_QUEUE, queue, "ibv_poll_cq");
  int count = 0;
  pthread_mutex_lock(&record->queue.lock);
  while (count < limit && record->queue.held) {
    struct held_completion held = take_held(record);
    // qedr would follow a pointer in the completion to the queue pair, which it has freed.
    REQUIRE(!(quirk.dangling && held.has_lost_its_queue_pair),
            "ibv_poll_cq: a completion of queue pair %u, which has been destroyed", held.completion.qp_num);
    completions[count++] = held.completion;
  }
  // A short result tells the program that the queue is empty, so the device fills the rest.
  int polled = count < limit ? provider.poll_cq(queue, limit - count, completions + count) : 0;
  pthread_mutex_unlock(&record->queue.lock);
  if (polled < 0) return polled;
  count += polled;

  for (int i = 0; i < count && quirk.vendor_err != UNSET; i++)
    if (completions[i].status != IBV_WC_SUCCESS) completions[i].vendor_err = quirk.vendor_err;
  return count;
}
