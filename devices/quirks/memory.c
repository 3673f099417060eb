// Memory regions and windows. The rules are those of ibv_reg_mr(3), ibv_alloc_mw(3) and ibv_bind_mw(3).

#include <errno.h>
#include <sys/mman.h>
#include <unistd.h>

#include "quirks.h"

// verbs.h has a macro of this name, which picks between the two functions below.
#undef ibv_reg_mr

#define REMOTE_CHANGES (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC)
#define WINDOW_ACCESS (REMOTE_CHANGES | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_ZERO_BASED)
#define REGION_ACCESS \
  (WINDOW_ACCESS | IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND | IBV_ACCESS_ON_DEMAND | IBV_ACCESS_HUGETLB | \
   IBV_ACCESS_RELAXED_ORDERING)

#define DMA_BUF_ACCESS (REMOTE_CHANGES | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_RELAXED_ORDERING)

static atomic_long live_windows;

static void check_access(unsigned access) {
  REQUIRE(!(access & ~REGION_ACCESS), "ibv_reg_mr: access %#x has unknown bits", access);
  REQUIRE(!(access & REMOTE_CHANGES) || access & IBV_ACCESS_LOCAL_WRITE,
          "ibv_reg_mr: REMOTE_WRITE and REMOTE_ATOMIC need LOCAL_WRITE");
  REQUIRE(!(access & IBV_ACCESS_HUGETLB) || access & IBV_ACCESS_ON_DEMAND, "ibv_reg_mr: HUGETLB needs ON_DEMAND");
}

EXPORTED struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *domain, void *start, size_t bytes, uint64_t iova,
                                         unsigned access) {
  struct object *owner = find_domain(domain, "ibv_reg_mr");
  check_access(access);
  bool is_relaxed = access & IBV_ACCESS_RELAXED_ORDERING;
  struct ibv_mr *region = NULL;
  if (is_relaxed && quirk.no_relaxed) {
    errno = EINVAL;
  } else {
    region = REAL(ibv_reg_mr_iova2)(real_domain(owner), start, bytes, iova, access);
  }
  log_line("reg_mr bytes=%zu relaxed=%d result=%s", bytes, is_relaxed, result_of(region));
  if (!region) return NULL;
  struct object *record = track(REGION, region);
  record->region.access = access;
  depend_on(record, owner);
  return region;
}

EXPORTED struct ibv_mr *ibv_reg_mr(struct ibv_pd *domain, void *start, size_t bytes, int access) {
  return ibv_reg_mr_iova2(domain, start, bytes, (uintptr_t)start, access);
}

// Soft-RoCE takes no dma-buf, so any file that can be mapped stands in for one. The registration pins its pages.
EXPORTED struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *domain, uint64_t offset, size_t bytes, uint64_t iova, int fd,
                                          int access) {
  uint64_t page = (uint64_t)getpagesize(), skipped = offset % page;
  REQUIRE(!(access & ~DMA_BUF_ACCESS), "ibv_reg_dmabuf_mr: access %#x is not for a dma-buf", access);
  REQUIRE(iova % page == skipped, "ibv_reg_dmabuf_mr: the iova and the offset are at different places in a page");
  char *start = mmap(NULL, skipped + bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, (off_t)(offset - skipped));
  if (start == MAP_FAILED) return NULL;
  struct ibv_mr *region = ibv_reg_mr_iova2(domain, start + skipped, bytes, iova, (unsigned)access);
  munmap(start, skipped + bytes);
  return region;
}

EXPORTED int ibv_dereg_mr(struct ibv_mr *region) {
  untrack(find_live(REGION, region, "ibv_dereg_mr"), "ibv_dereg_mr");
  return REAL(ibv_dereg_mr)(region);
}

struct ibv_mw *alloc_mw(struct ibv_pd *domain, enum ibv_mw_type type) {
  struct object *owner = find_domain(domain, "ibv_alloc_mw");
  REQUIRE(type == IBV_MW_TYPE_1 || type == IBV_MW_TYPE_2, "ibv_alloc_mw: there is no type %d", type);
  struct ibv_mw *window = NULL;
  long others = live_windows++;
  if (quirk.no_alloc_mw) {
    errno = EOPNOTSUPP;
  } else if (quirk.max_windows != UNSET && others >= quirk.max_windows) {
    errno = ENOMEM;
  } else {
    window = provider.alloc_mw(real_domain(owner), type);
  }
  log_line("alloc_mw result=%s", result_of(window));
  if (window) {
    depend_on(track(WINDOW, window), owner);
  } else {
    live_windows--;
  }
  return window;
}

int dealloc_mw(struct ibv_mw *window) {
  untrack(find_live(WINDOW, window, "ibv_dealloc_mw"), "ibv_dealloc_mw");
  live_windows--;
  return provider.dealloc_mw(window);
}

void check_bind(const struct ibv_send_wr *request) {
  const char *call = "ibv_post_send, bind";
  const struct ibv_mw *window = request->bind_mw.mw;
  const struct ibv_mw_bind_info *bind = &request->bind_mw.bind_info;
  find_live(WINDOW, window, call);
  unsigned access = find_live(REGION, bind->mr, call)->region.access;

  REQUIRE(window->type == IBV_MW_TYPE_2, "%s: the window is not of type 2", call);
  REQUIRE(request->bind_mw.rkey >> 8 == window->rkey >> 8, "%s: more than the key's low 8 bits change", call);
  REQUIRE(!(bind->mw_access_flags & ~WINDOW_ACCESS), "%s: access %#x is not for a window", call,
          bind->mw_access_flags);
  REQUIRE(access & IBV_ACCESS_MW_BIND, "%s: the region lacks MW_BIND", call);
  REQUIRE(!(bind->mw_access_flags & REMOTE_CHANGES) || access & IBV_ACCESS_LOCAL_WRITE,
          "%s: REMOTE_WRITE and REMOTE_ATOMIC need a region with LOCAL_WRITE", call);
  // An address below the region wraps round to an offset that is too large.
  uint64_t offset = bind->addr - (uintptr_t)bind->mr->addr;
  REQUIRE(offset <= bind->mr->length && bind->length <= bind->mr->length - offset,
          "%s: the range is not inside the region", call);
}
