// What is posted to a send queue. The rules are those of ibv_post_send(3) and ibv_alloc_td(3).

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

#include "quirks.h"

// The longest inline send so far. It is UNSET in a process that has posted nothing, such as a shell.
static atomic_long longest_inline_bytes = UNSET;

static const char *name_of(enum ibv_wr_opcode opcode) {
  switch (opcode) {
    case IBV_WR_SEND: return "send";
    case IBV_WR_SEND_WITH_IMM: return "send_with_immediate";
    case IBV_WR_SEND_WITH_INV: return "send_with_invalidate";
    case IBV_WR_RDMA_WRITE: return "write";
    case IBV_WR_RDMA_WRITE_WITH_IMM: return "write_with_immediate";
    case IBV_WR_RDMA_READ: return "read";
    case IBV_WR_BIND_MW: return "bind";
    case IBV_WR_LOCAL_INV: return "invalidate";
    default: return "other";
  }
}

// Logs a list as the program gave it, unless it is only plain SENDs.
static void log_list(const struct ibv_send_wr *list) {
  const struct ibv_send_wr *request = list;
  while (request && request->opcode == IBV_WR_SEND) request = request->next;
  if (!request || !quirk.log) return;

  char *names;
  size_t bytes;
  FILE *stream = open_memstream(&names, &bytes);
  if (!stream) give_up("out of memory");
  for (request = list; request; request = request->next)
    fprintf(stream, " %s%s", name_of(request->opcode), request->send_flags & IBV_SEND_SIGNALED ? "*" : "");
  fclose(stream);
  log_line("post%s", names);
  free(names);
}

// Checks a request's inline data, and returns its length.
static long check_inline(const struct ibv_send_wr *request, uint32_t max_bytes) {
  if (!(request->send_flags & IBV_SEND_INLINE)) return 0;
  enum ibv_wr_opcode opcode = request->opcode;
  REQUIRE(opcode == IBV_WR_SEND || opcode == IBV_WR_SEND_WITH_IMM || opcode == IBV_WR_SEND_WITH_INV ||
              opcode == IBV_WR_RDMA_WRITE || opcode == IBV_WR_RDMA_WRITE_WITH_IMM,
          "ibv_post_send: %s cannot be inline", name_of(opcode));
  long bytes = 0;
  for (int i = 0; i < request->num_sge; i++) bytes += request->sg_list[i].length;
  REQUIRE(bytes <= max_bytes, "ibv_post_send: %ld bytes inline, and the queue pair takes %u", bytes, max_bytes);
  return bytes;
}

static void note_inline(long bytes) {
  long longest = longest_inline_bytes;
  while (bytes > longest && !atomic_compare_exchange_weak(&longest_inline_bytes, &longest, bytes)) continue;
}

__attribute__((destructor)) static void log_longest_inline(void) {
  if (longest_inline_bytes != UNSET) log_line("longest_inline bytes=%ld", (long)longest_inline_bytes);
}

static bool is_too_long_a_bind(const struct ibv_send_wr *request) {
  return request->opcode == IBV_WR_BIND_MW && quirk.max_bind != UNSET &&
         request->bind_mw.bind_info.length > (uint64_t)quirk.max_bind;
}

// Posts a list as mlx5 does: it stops at a bind that is too long, and what came before stays posted.
static int post_until_refused(struct ibv_qp *queue_pair, struct ibv_send_wr *list, struct ibv_send_wr **bad) {
  struct ibv_send_wr *last = NULL, *refused = list;
  while (refused && !is_too_long_a_bind(refused)) {
    last = refused;
    refused = refused->next;
  }
  if (!refused) return provider.post_send(queue_pair, list, bad);
  if (last) {
    last->next = NULL;
    int error = provider.post_send(queue_pair, list, bad);
    last->next = refused;
    if (error) return error;
  }
  *bad = refused;
  return EOPNOTSUPP;
}

int post_send(struct ibv_qp *queue_pair, struct ibv_send_wr *list, struct ibv_send_wr **bad) {
  struct object *record = find_live(QUEUE_PAIR, queue_pair, "ibv_post_send");
  struct object *thread_domain = record->queue_pair.thread_domain;
  // The queue pairs of a thread domain share a doorbell, and have no lock.
  REQUIRE(!thread_domain || !atomic_exchange(&thread_domain->thread_domain.is_posting, true),
          "ibv_post_send: two threads post in one thread domain at once");

  for (const struct ibv_send_wr *request = list; request; request = request->next) {
    note_inline(check_inline(request, record->queue_pair.max_inline_bytes));
    if (request->opcode == IBV_WR_BIND_MW) check_bind(request);
  }
  log_list(list);
  int error = post_until_refused(queue_pair, list, bad);

  if (thread_domain) thread_domain->thread_domain.is_posting = false;
  return error;
}
