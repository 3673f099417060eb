// What the shim says: broken rules on stderr, and calls in the log.

#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "quirks.h"

// Writes a line with one system call, so that the lines of several threads and processes do not mix.
static void write_line(int file, const char *prefix, const char *format, va_list arguments) {
  char *message, *line;
  if (vasprintf(&message, format, arguments) < 0) abort();
  int bytes = asprintf(&line, "%s%s\n", prefix, message);
  if (bytes < 0 || write(file, line, bytes) != bytes) abort();
  free(line);
  free(message);
}

void give_up(const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  write_line(STDERR_FILENO, "quirks: ", format, arguments);
  va_end(arguments);
  abort();
}

void violation(const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  write_line(STDERR_FILENO, "quirks: VIOLATION ", format, arguments);
  va_end(arguments);
  abort();
}

void log_line(const char *format, ...) {
  if (!quirk.log) return;
  int saved_errno = errno;
  // The file is opened for each line, so that the shim adds no descriptor to those that a test counts.
  int file = open(quirk.log, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0644);
  if (file < 0) give_up("cannot open QUIRK_LOG, %s: %m", quirk.log);
  va_list arguments;
  va_start(arguments, format);
  write_line(file, "", format, arguments);
  va_end(arguments);
  close(file);
  errno = saved_errno;
}

const char *result_of(const void *made) {
  if (made) return "ok";
  const char *name = strerrorname_np(errno);
  return name ? name : "unknown";
}
