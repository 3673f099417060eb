// Protection domains, and the thread domains and parent domains that Soft-RoCE lacks.
//
// The last two exist only in the shim. Wherever the program passes a parent domain, the provider gets
// the protection domain inside it.

#include <errno.h>
#include <stdlib.h>

#include "quirks.h"

struct object *find_domain(const struct ibv_pd *domain, const char *call) {
  struct object *parent = find(PARENT_DOMAIN, domain);
  return parent ? parent : find_live(DOMAIN, domain, call);
}

struct ibv_pd *real_domain(const struct object *domain) {
  return domain->kind == PARENT_DOMAIN ? domain->parent_domain.inner : domain->handle;
}

EXPORTED struct ibv_pd *ibv_alloc_pd(struct ibv_context *context) {
  struct ibv_pd *domain = REAL(ibv_alloc_pd)(context);
  if (domain) track(DOMAIN, domain);
  return domain;
}

EXPORTED int ibv_dealloc_pd(struct ibv_pd *domain) {
  struct object *record = find_domain(domain, "ibv_dealloc_pd");
  bool is_parent = record->kind == PARENT_DOMAIN;
  untrack(record, "ibv_dealloc_pd");
  if (!is_parent) return REAL(ibv_dealloc_pd)(domain);
  log_line("dealloc_parent_domain");
  free(domain);
  return 0;
}

static struct ibv_td *alloc_td(struct ibv_context *context, struct ibv_td_init_attr *attributes) {
  REQUIRE(attributes, "ibv_alloc_td: the attributes are null");
  REQUIRE(attributes->comp_mask == 0, "ibv_alloc_td: comp_mask is %#x, and must be 0", attributes->comp_mask);
  if (quirk.thread_domains == FAILS) {
    errno = ENOMEM;
    log_line("alloc_td result=%s", result_of(NULL));
    return NULL;
  }
  struct ibv_td *domain = allocate(sizeof *domain);
  domain->context = context;
  track(THREAD_DOMAIN, domain);
  log_line("alloc_td");
  return domain;
}

static int dealloc_td(struct ibv_td *domain) {
  untrack(find_live(THREAD_DOMAIN, domain, "ibv_dealloc_td"), "ibv_dealloc_td");
  log_line("dealloc_td");
  free(domain);
  return 0;
}

static struct ibv_pd *alloc_parent_domain(struct ibv_context *context,
                                          struct ibv_parent_domain_init_attr *attributes) {
  const char *call = "ibv_alloc_parent_domain";
  REQUIRE(attributes, "%s: the attributes are null", call);
  uint32_t mask = attributes->comp_mask;
  uint32_t known = IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS | IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT;
  REQUIRE(!(mask & ~known), "%s: comp_mask %#x has unknown bits", call, mask);
  REQUIRE(!(mask & IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS) || (attributes->alloc && attributes->free),
          "%s: comp_mask names allocators that are null", call);
  struct object *inner = find_live(DOMAIN, attributes->pd, call);
  struct object *thread_domain = attributes->td ? find_live(THREAD_DOMAIN, attributes->td, call) : NULL;
  REQUIRE(attributes->pd->context == context && (!thread_domain || attributes->td->context == context),
          "%s: a domain belongs to another context", call);

  struct ibv_pd *domain = allocate(sizeof *domain);
  *domain = *attributes->pd;
  struct object *record = track(PARENT_DOMAIN, domain);
  record->parent_domain.inner = attributes->pd;
  record->parent_domain.thread_domain = thread_domain;
  depend_on(record, inner);
  depend_on(record, thread_domain);
  // The manual does not ask for this, but the context may close once the protection domain is gone.
  if (thread_domain) depend_on(thread_domain, inner);
  log_line("alloc_parent_domain");
  return domain;
}

void offer_thread_domains(struct ibv_context *context) {
  struct verbs_context *extended = verbs_get_ctx(context);
  if (!extended || extended->sz < sizeof *extended) give_up("libibverbs is older than its header");
  extended->alloc_td = alloc_td;
  extended->dealloc_td = dealloc_td;
  extended->alloc_parent_domain = alloc_parent_domain;
}
