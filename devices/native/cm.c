// The connection manager: librdmacm's ids and events, over Unix sockets.
//
// Only the port of an address counts. It names an abstract Unix socket, so no packet leaves the
// host. The handshake is InfiniBand's: a request, which here also carries the wire's descriptor, a
// reply or a reject, and the client's "ready". Closing the socket disconnects.
//
// An event channel's descriptor is an epoll set. It has the socket of each id, and a counter of the
// events that arose locally and wait in a list.

#include "native.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

// InfiniBand's reasons for a reject.
enum { REJECT_NO_LISTENER = 8, REJECT_BY_PEER = 28 };

// The ports that a bind to port 0 chooses from.
enum { FIRST_FREE_PORT = 49152, LAST_FREE_PORT = 65535 };

// One step of the handshake.
struct message {
    // The event that it causes at the peer.
    enum rdma_cm_event_type type;
    // The addresses of a request.
    struct sockaddr_storage source;
    struct sockaddr_storage destination;
    uint8_t responder_resources;
    uint8_t initiator_depth;
    uint8_t private_data_len;
    char private_data[UINT8_MAX];
};

struct event {
    struct rdma_cm_event cm;
    // Holds the private data that `cm` points to.
    struct message message;
    struct event *next;
};

struct channel {
    struct rdma_event_channel cm;
    // An eventfd that counts the events in `first`.
    int count_fd;
    struct event *first;
};

enum state { IDLE, LISTENING, CONNECTING, ACCEPTING, ESTABLISHED };

struct id {
    struct rdma_cm_id cm;
    enum state state;
    int socket;
    // The wire of a request, until it is accepted.
    int wire_fd;
};

// Room for one descriptor beside a message.
union control {
    struct cmsghdr header;
    char bytes[CMSG_SPACE(sizeof(int))];
};

// Closes a descriptor if it is open, and keeps `errno`.
static void close_once(int *fd) {
    int error = errno;
    if (*fd >= 0) {
        close(*fd);
    }
    *fd = -1;
    errno = error;
}

// Addresses

static int copy_address(struct sockaddr_storage *to, const struct sockaddr *from) {
    if (from->sa_family != AF_INET && from->sa_family != AF_INET6) {
        errno = EAFNOSUPPORT;
        return -1;
    }
    bool is_v4 = from->sa_family == AF_INET;
    memcpy(to, from, is_v4 ? sizeof(struct sockaddr_in) : sizeof(struct sockaddr_in6));
    return 0;
}

// `port` is in network order. Both IP versions keep it where `sin_port` is.
static struct sockaddr_un socket_name(in_port_t port) {
    struct sockaddr_un name = {.sun_family = AF_UNIX};
    snprintf(name.sun_path + 1, sizeof name.sun_path - 1, "spinrpc-native/%u/%u", getuid(),
             ntohs(port));
    return name;
}

static int open_socket(struct id *id) {
    if (id->socket < 0) {
        id->socket = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    }
    return id->socket < 0 ? -1 : 0;
}

static int bind_port(struct id *id, in_port_t port) {
    struct sockaddr_un name = socket_name(port);
    if (bind(id->socket, (struct sockaddr *)&name, sizeof name)) {
        return -1;
    }
    id->cm.route.addr.src_sin.sin_port = port;
    return 0;
}

static int bind_free_port(struct id *id) {
    for (int port = FIRST_FREE_PORT; port <= LAST_FREE_PORT; port++) {
        if (bind_port(id, htons(port)) == 0) {
            return 0;
        }
        if (errno != EADDRINUSE) {
            break;
        }
    }
    return -1;
}

// Messages

// Sends a message, with `wire_fd` unless that is -1.
static int send_message(struct id *id, enum rdma_cm_event_type type,
                        const struct rdma_conn_param *parameters, int wire_fd) {
    struct message message;
    memset(&message, 0, sizeof message);
    message.type = type;
    message.source = id->cm.route.addr.src_storage;
    message.destination = id->cm.route.addr.dst_storage;
    if (parameters) {
        message.responder_resources = parameters->responder_resources;
        message.initiator_depth = parameters->initiator_depth;
    }
    if (parameters && parameters->private_data) {
        message.private_data_len = parameters->private_data_len;
        memcpy(message.private_data, parameters->private_data, parameters->private_data_len);
    }
    struct iovec part = {.iov_base = &message, .iov_len = sizeof message};
    struct msghdr envelope = {.msg_iov = &part, .msg_iovlen = 1};
    union control control = {.bytes = {0}};
    if (wire_fd >= 0) {
        control.header.cmsg_len = CMSG_LEN(sizeof wire_fd);
        control.header.cmsg_level = SOL_SOCKET;
        control.header.cmsg_type = SCM_RIGHTS;
        memcpy(CMSG_DATA(&control.header), &wire_fd, sizeof wire_fd);
        envelope.msg_control = &control;
        envelope.msg_controllen = sizeof control;
    }
    return TEMP_FAILURE_RETRY(sendmsg(id->socket, &envelope, MSG_NOSIGNAL)) < 0 ? -1 : 0;
}

// Waits for a message, and keeps any descriptor in `wire_fd`. Returns false if the peer is gone.
static bool receive_message(struct id *id, struct message *message) {
    union control control;
    struct iovec part = {.iov_base = message, .iov_len = sizeof *message};
    struct msghdr envelope = {
        .msg_iov = &part,
        .msg_iovlen = 1,
        .msg_control = &control,
        .msg_controllen = sizeof control,
    };
    if (TEMP_FAILURE_RETRY(recvmsg(id->socket, &envelope, MSG_CMSG_CLOEXEC)) != sizeof *message) {
        return false;
    }
    struct cmsghdr *header = CMSG_FIRSTHDR(&envelope);
    if (header && header->cmsg_type == SCM_RIGHTS && header->cmsg_len == CMSG_LEN(sizeof(int))) {
        close_once(&id->wire_fd);
        memcpy(&id->wire_fd, CMSG_DATA(header), sizeof(int));
    }
    return true;
}

// Events

static int watch(struct id *id) {
    struct epoll_event interest = {.events = EPOLLIN, .data.ptr = id};
    return epoll_ctl(id->cm.channel->fd, EPOLL_CTL_ADD, id->socket, &interest);
}

static void unwatch(struct id *id) {
    epoll_ctl(id->cm.channel->fd, EPOLL_CTL_DEL, id->socket, NULL);
}

static struct event *new_event(struct id *id, enum rdma_cm_event_type type, int status) {
    struct event *event = native_allocate(sizeof *event);
    event->cm = (struct rdma_cm_event){.id = &id->cm, .event = type, .status = status};
    return event;
}

static struct event *event_from_message(struct id *id, const struct message *message) {
    bool is_reject = message->type == RDMA_CM_EVENT_REJECTED;
    struct event *event = new_event(id, message->type, is_reject ? REJECT_BY_PEER : 0);
    event->message = *message;
    // The depths change places, since each side sees them from its own end.
    event->cm.param.conn = (struct rdma_conn_param){
        .private_data = event->message.private_data,
        .private_data_len = message->private_data_len,
        .responder_resources = message->initiator_depth,
        .initiator_depth = message->responder_resources,
    };
    return event;
}

static int queue_event(struct id *id, enum rdma_cm_event_type type, int status) {
    struct channel *channel = (struct channel *)id->cm.channel;
    struct event **link = &channel->first;
    while (*link) {
        link = &(*link)->next;
    }
    *link = new_event(id, type, status);
    return eventfd_write(channel->count_fd, 1);
}

static struct event *unqueue_event(struct channel *channel, struct event **link) {
    struct event *event = *link;
    eventfd_t one;
    *link = event->next;
    eventfd_read(channel->count_fd, &one);
    return event;
}

// Takes a listener's next client. Returns null if that has already left.
static struct event *on_request(struct id *listener) {
    int socket = TEMP_FAILURE_RETRY(accept4(listener->socket, NULL, NULL, SOCK_CLOEXEC));
    if (socket < 0) {
        native_fail("a client cannot be accepted; raise the limit on open files");
    }
    struct rdma_cm_id *cm;
    rdma_create_id(listener->cm.channel, &cm, listener->cm.context, listener->cm.ps);
    struct id *id = (struct id *)cm;
    id->socket = socket;
    id->state = ACCEPTING;
    // A client sends its request in the same call that connects, so this wait is short.
    struct message message;
    if (!receive_message(id, &message) || watch(id)) {
        rdma_destroy_id(cm);
        return NULL;
    }
    cm->route.addr.src_storage = message.destination;
    cm->route.addr.dst_storage = message.source;
    struct event *event = event_from_message(id, &message);
    event->cm.listen_id = &listener->cm;
    return event;
}

// Reads what the peer of a connection has sent.
static struct event *on_message(struct id *id) {
    struct message message;
    if (!receive_message(id, &message)) {
        unwatch(id);
        return id->state == ESTABLISHED ? new_event(id, RDMA_CM_EVENT_DISCONNECTED, 0)
                                        : new_event(id, RDMA_CM_EVENT_REJECTED, REJECT_BY_PEER);
    }
    if (message.type == RDMA_CM_EVENT_REJECTED) {
        unwatch(id);
        return event_from_message(id, &message);
    }
    if (id->state == CONNECTING) {
        // This fails only if the server has left, and the next event says so.
        send_message(id, RDMA_CM_EVENT_ESTABLISHED, NULL, -1);
    }
    id->state = ESTABLISHED;
    return event_from_message(id, &message);
}

// The interface of librdmacm

struct rdma_event_channel *rdma_create_event_channel(void) {
    struct channel *channel = native_allocate(sizeof *channel);
    struct epoll_event interest = {.events = EPOLLIN, .data.ptr = NULL};
    channel->cm.fd = epoll_create1(EPOLL_CLOEXEC);
    channel->count_fd = eventfd(0, EFD_CLOEXEC | EFD_SEMAPHORE);
    if (channel->cm.fd < 0 || channel->count_fd < 0 ||
        epoll_ctl(channel->cm.fd, EPOLL_CTL_ADD, channel->count_fd, &interest)) {
        rdma_destroy_event_channel(&channel->cm);
        return NULL;
    }
    return &channel->cm;
}

void rdma_destroy_event_channel(struct rdma_event_channel *cm) {
    struct channel *channel = (struct channel *)cm;
    close_once(&channel->cm.fd);
    close_once(&channel->count_fd);
    free(channel);
}

// It blocks, unless the program has made the channel's descriptor non-blocking.
int rdma_get_cm_event(struct rdma_event_channel *cm, struct rdma_cm_event **out) {
    struct channel *channel = (struct channel *)cm;
    struct event *event = channel->first ? unqueue_event(channel, &channel->first) : NULL;
    while (!event) {
        struct epoll_event ready;
        int timeout = fcntl(cm->fd, F_GETFL) & O_NONBLOCK ? 0 : -1;
        int count = TEMP_FAILURE_RETRY(epoll_wait(cm->fd, &ready, 1, timeout));
        if (count < 1) {
            errno = count == 0 ? EAGAIN : errno;
            return -1;
        }
        struct id *id = ready.data.ptr;
        event = id->state == LISTENING ? on_request(id) : on_message(id);
    }
    *out = &event->cm;
    return 0;
}

int rdma_ack_cm_event(struct rdma_cm_event *event) {
    free(event);
    return 0;
}

int rdma_create_id(struct rdma_event_channel *channel, struct rdma_cm_id **out, void *context,
                   enum rdma_port_space port_space) {
    // Without a channel an id would be synchronous.
    if (!channel) {
        errno = EOPNOTSUPP;
        return -1;
    }
    struct id *id = native_allocate(sizeof *id);
    id->cm.verbs = native_context();
    id->cm.channel = channel;
    id->cm.context = context;
    id->cm.ps = port_space;
    id->cm.port_num = 1;
    id->cm.qp_type = IBV_QPT_RC;
    id->socket = -1;
    id->wire_fd = -1;
    *out = &id->cm;
    return 0;
}

int rdma_destroy_id(struct rdma_cm_id *cm) {
    struct id *id = (struct id *)cm;
    struct channel *channel = (struct channel *)cm->channel;
    for (struct event **link = &channel->first; *link;) {
        if ((*link)->cm.id == cm) {
            free(unqueue_event(channel, link));
        } else {
            link = &(*link)->next;
        }
    }
    // A forked child may still hold the socket, so closing alone might not unwatch it.
    unwatch(id);
    close_once(&id->socket);
    close_once(&id->wire_fd);
    free(id);
    return 0;
}

// No option means anything here: nothing is routed, lost or sent again.
int rdma_set_option(struct rdma_cm_id *cm, int level, int option, void *value, size_t length) {
    return 0;
}

int rdma_notify(struct rdma_cm_id *cm, enum ibv_event_type event) {
    return 0;
}

int rdma_bind_addr(struct rdma_cm_id *cm, struct sockaddr *address) {
    struct id *id = (struct id *)cm;
    if (copy_address(&cm->route.addr.src_storage, address) || open_socket(id)) {
        return -1;
    }
    in_port_t port = cm->route.addr.src_sin.sin_port;
    return port ? bind_port(id, port) : bind_free_port(id);
}

int rdma_listen(struct rdma_cm_id *cm, int backlog) {
    struct id *id = (struct id *)cm;
    id->state = LISTENING;
    return listen(id->socket, SOMAXCONN) ? -1 : watch(id);
}

int rdma_resolve_addr(struct rdma_cm_id *cm, struct sockaddr *source, struct sockaddr *destination,
                      int timeout_ms) {
    struct id *id = (struct id *)cm;
    if (copy_address(&cm->route.addr.dst_storage, destination) ||
        (source && rdma_bind_addr(cm, source))) {
        return -1;
    }
    // A client that has not been bound has its server's IP address, since both are on one host.
    if (id->socket < 0) {
        cm->route.addr.src_storage = cm->route.addr.dst_storage;
        if (open_socket(id) || bind_free_port(id)) {
            return -1;
        }
    }
    return queue_event(id, RDMA_CM_EVENT_ADDR_RESOLVED, 0);
}

int rdma_resolve_route(struct rdma_cm_id *cm, int timeout_ms) {
    return queue_event((struct id *)cm, RDMA_CM_EVENT_ROUTE_RESOLVED, 0);
}

int rdma_connect(struct rdma_cm_id *cm, struct rdma_conn_param *parameters) {
    struct id *id = (struct id *)cm;
    struct sockaddr_un name = socket_name(cm->route.addr.dst_sin.sin_port);
    int wire_fd = memfd_create("spinrpc-native", MFD_CLOEXEC);
    if (wire_fd < 0 || ftruncate(wire_fd, sizeof(struct wire)) ||
        native_attach(cm->qp, wire_fd, false)) {
        close_once(&wire_fd);
        return -1;
    }
    id->state = CONNECTING;
    bool is_sent =
        !TEMP_FAILURE_RETRY(connect(id->socket, (struct sockaddr *)&name, sizeof name)) &&
        !send_message(id, RDMA_CM_EVENT_CONNECT_REQUEST, parameters, wire_fd);
    close_once(&wire_fd);
    return is_sent ? watch(id) : queue_event(id, RDMA_CM_EVENT_REJECTED, REJECT_NO_LISTENER);
}

int rdma_accept(struct rdma_cm_id *cm, struct rdma_conn_param *parameters) {
    struct id *id = (struct id *)cm;
    if (native_attach(cm->qp, id->wire_fd, true)) {
        return -1;
    }
    close_once(&id->wire_fd);
    return send_message(id, RDMA_CM_EVENT_ESTABLISHED, parameters, -1);
}

int rdma_reject(struct rdma_cm_id *cm, const void *private_data, uint8_t length) {
    struct id *id = (struct id *)cm;
    struct rdma_conn_param parameters = {.private_data = private_data, .private_data_len = length};
    unwatch(id);
    return send_message(id, RDMA_CM_EVENT_REJECTED, &parameters, -1);
}

// Both sides then read the end of the socket, and so both get an event.
int rdma_disconnect(struct rdma_cm_id *cm) {
    return shutdown(((struct id *)cm)->socket, SHUT_RDWR);
}
