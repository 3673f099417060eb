// Reads the settings from the environment, once, as the library is loaded.

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "quirks.h"

struct settings quirk;

// How many variables have been read. Any further one is misspelt, and its test would prove nothing.
static int known_variables;

static const char *text(const char *name) {
  const char *value = getenv(name);
  known_variables += value != NULL;
  return value && *value ? value : NULL;
}

static long number(const char *name) {
  const char *value = text(name);
  if (!value) return UNSET;
  char *end;
  long parsed = strtol(value, &end, 0);
  if (*end || parsed < 0) give_up("%s is %s, and must be a number from 0 up", name, value);
  return parsed;
}

static enum feature feature(const char *name) {
  const char *value = text(name);
  if (!value || !strcmp(value, "0")) return ABSENT;
  if (!strcmp(value, "1")) return WORKS;
  if (!strcmp(value, "fail")) return FAILS;
  give_up("%s is %s, and must be 0, 1 or fail", name, value);
}

__attribute__((constructor)) static void read_settings(void) {
  quirk.log = text("QUIRK_LOG");
  quirk.numa_dir = text("QUIRK_NUMA_DIR");
  quirk.dangling = number("QUIRK_DANGLING") > 0;
  quirk.no_alloc_mw = number("QUIRK_NO_ALLOC_MW") > 0;
  quirk.no_relaxed = number("QUIRK_NO_RELAXED") > 0;
  quirk.inline_reported = number("QUIRK_INLINE_REPORTED");
  quirk.max_bind = number("QUIRK_MAX_BIND");
  quirk.max_inline = number("QUIRK_MAX_INLINE");
  quirk.max_windows = number("QUIRK_MAX_WINDOWS");
  quirk.vectors = number("QUIRK_VECTORS");
  quirk.vendor = number("QUIRK_VENDOR");
  quirk.vendor_err = number("QUIRK_VENDOR_ERR");
  quirk.mlx5 = feature("QUIRK_MLX5");
  quirk.thread_domains = feature("QUIRK_THREAD_DOMAINS");

  int variables = 0;
  for (char **entry = environ; *entry; entry++) variables += !strncmp(*entry, "QUIRK_", strlen("QUIRK_"));
  if (variables > known_variables) give_up("a variable that starts with QUIRK_ is not one of the settings");
  if (quirk.numa_dir && strlen(quirk.numa_dir) >= IBV_SYSFS_PATH_MAX) give_up("QUIRK_NUMA_DIR is too long");
}
