// The program's live objects, and what each depends on. These records show the use of an object after
// its destruction, and a wrong order of destruction.

#include <stdlib.h>

#include "quirks.h"

static const char *const kind_names[] = {
    [DOMAIN] = "protection domain",
    [PARENT_DOMAIN] = "parent domain",
    [THREAD_DOMAIN] = "thread domain",
    [REGION] = "memory region",
    [WINDOW] = "memory window",
    [COMPLETION_QUEUE] = "completion queue",
    [QUEUE_PAIR] = "queue pair",
};

// A list for each kind, so that a poll does not search through the regions.
static struct object *live[QUEUE_PAIR + 1];
// Guards the lists and the dependencies. It is never held over a call to the provider.
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

void *allocate(size_t bytes) {
  void *memory = calloc(1, bytes);
  if (!memory) give_up("out of memory");
  return memory;
}

struct object *track(enum kind kind, void *handle) {
  struct object *object = allocate(sizeof *object);
  object->kind = kind;
  object->handle = handle;
  pthread_mutex_lock(&lock);
  object->next = live[kind];
  live[kind] = object;
  pthread_mutex_unlock(&lock);
  return object;
}

void depend_on(struct object *object, struct object *dependency) {
  if (!dependency) return;
  pthread_mutex_lock(&lock);
  for (int i = 0; i < MAX_DEPENDENCIES && object->dependencies[i] != dependency; i++) {
    if (object->dependencies[i]) continue;
    object->dependencies[i] = dependency;
    dependency->dependants++;
    break;
  }
  pthread_mutex_unlock(&lock);
}

struct object *find(enum kind kind, const void *handle) {
  pthread_mutex_lock(&lock);
  struct object *object = live[kind];
  while (object && object->handle != handle) object = object->next;
  pthread_mutex_unlock(&lock);
  return object;
}

struct object *find_live(enum kind kind, const void *handle, const char *call) {
  struct object *object = find(kind, handle);
  REQUIRE(object, "%s: %p is not a live %s", call, handle, kind_names[kind]);
  return object;
}

// The name of some kind of object that depends on `dependency`.
static const char *name_a_dependant(const struct object *dependency) {
  for (int kind = 0; kind <= QUEUE_PAIR; kind++)
    for (struct object *object = live[kind]; object; object = object->next)
      for (int i = 0; i < MAX_DEPENDENCIES; i++)
        if (object->dependencies[i] == dependency) return kind_names[kind];
  return "lost object";
}

void untrack(struct object *object, const char *call) {
  pthread_mutex_lock(&lock);
  REQUIRE(object->dependants == 0, "%s: the %s still has a %s", call, kind_names[object->kind],
          name_a_dependant(object));
  for (int i = 0; i < MAX_DEPENDENCIES && object->dependencies[i]; i++) object->dependencies[i]->dependants--;
  struct object **link = &live[object->kind];
  while (*link != object) link = &(*link)->next;
  *link = object->next;
  pthread_mutex_unlock(&lock);
  free(object);
}
