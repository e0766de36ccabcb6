// The socket hooks. They replace a frontend's address with a backend's before a packet exists, and show the caller the
// frontend's address again. kuryr-daemon decides what is in the maps, and `layout.rs` must match the types here.
//
// The file includes no header, so that the build needs nothing but clang.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

#define SECTION(name) __attribute__((section(name), used))
#define INLINE static inline __attribute__((always_inline))
#define SECOND 1000000000ULL

// These are fixed parts of the kernel's interface.
enum { TCP = 6, UDP = 17, ECONNREFUSED = 111 };
enum { HASH = 1, ARRAY = 2, SOCKET_STORAGE = 24 };
enum { NO_PREALLOC = 1, CREATE = 1 };
enum { REFUSE = 0, PROCEED = 1 };

struct call {
    u32 user_family, user_ip4, user_ip6[4], user_port, family, type, protocol, source_ip4, source_ip6[4];
    void *socket;
};

static void *(*const map_lookup)(void *map, const void *key) = (void *)1;
static long (*const map_update)(void *map, const void *key, const void *value, u64 flags) = (void *)2;
static u32 (*const random_number)(void) = (void *)7;
static u64 (*const current_user_and_group)(void) = (void *)15;
static void *(*const storage_get)(void *map, void *socket, void *value, u64 flags) = (void *)107;
static long (*const storage_delete)(void *map, void *socket) = (void *)108;
static u64 (*const namespace_cookie)(volatile void *call) = (void *)122;
static u64 (*const monotonic_time)(void) = (void *)5;
static long (*const set_error)(int error) = (void *)187;

// An IPv4 address has the form ::ffff:a.b.c.d, which is also how an IPv6 socket names it.
struct address {
    u32 ip[4];
    u16 port;
    // These two are zero except in the key of a frontend.
    u8 protocol, scope;
};

enum { SCOPE_ALL, SCOPE_PODS, SCOPE_HOST, SCOPE_NODE_PORT };

struct frontend {
    u32 backends, affinity_seconds;
    u8 is_cluster_ip, has_fallback, unused[2];
};

struct client {
    u8 scope, bypasses_tcp, bypasses_udp, has_sidecar_user;
    u32 sidecar_user;
};

struct position {
    struct address frontend;
    u32 index;
};

struct translation {
    struct address frontend, backend;
};

struct affinity_key {
    u64 cookie;
    struct address frontend;
    u32 unused;
};

struct affinity {
    u64 expiry;
    struct address backend;
    u32 unused;
};

struct heartbeat {
    u64 generation, expiry;
};

// A UDP socket that is not connected may call many frontends, and keeps its backend for each.
#define FLOWS 32
struct flow {
    struct translation translation;
    u64 last_sent;
    // When the socket sent the oldest datagram that has had no reply, or zero.
    u64 unanswered_since;
};

struct flows {
    struct flow each[FLOWS];
};

#define MAP(name, kind, flags, size, key_type, value_type) \
    struct {                                               \
        int (*type)[kind];                                 \
        int (*map_flags)[flags];                           \
        int (*max_entries)[size];                          \
        key_type *key;                                     \
        value_type *value;                                 \
    } name SECTION(".maps")

struct ip {
    u32 words[4];
};

// The daemon creates these anew each time that it loads the hooks, and chooses their sizes.
MAP(frontends, HASH, NO_PREALLOC, 1, struct address, struct frontend);
MAP(backends, HASH, NO_PREALLOC, 1, struct position, struct address);
// The backends of the frontends whose clients stay with one backend, to check that it has not left.
MAP(members, HASH, NO_PREALLOC, 1, struct translation, u8);
MAP(nodes, HASH, NO_PREALLOC, 1, struct ip, u8);

// These are pinned, and pass from one daemon to the next. Rename a map when you change its types.
MAP(heartbeat, ARRAY, 0, 1, u32, struct heartbeat);
// The key is the cookie of a network namespace. Sockets in other namespaces are left alone.
MAP(clients, HASH, NO_PREALLOC, 4096, u64, struct client);
MAP(affinities, HASH, NO_PREALLOC, 32768, struct affinity_key, struct affinity);
MAP(peers, SOCKET_STORAGE, NO_PREALLOC, 0, int, struct translation);
MAP(flows, SOCKET_STORAGE, NO_PREALLOC, 0, int, struct flows);

// The daemon sets these when it loads the hooks. While an old and a new generation are both attached, only the one that
// the heartbeat names does anything.
volatile const u64 generation = 0;
volatile const u8 can_set_error = 0;

INLINE struct heartbeat *own_heartbeat(void) {
    u32 first = 0;
    struct heartbeat *found = map_lookup(&heartbeat, &first);
    return found && found->generation == generation ? found : 0;
}

// The comparison has no branch, so that the verifier has few paths to check in the loops below.
INLINE int is_same(const struct address *a, const struct address *b) {
    u32 difference = (a->ip[0] ^ b->ip[0]) | (a->ip[1] ^ b->ip[1]) | (a->ip[2] ^ b->ip[2]) | (a->ip[3] ^ b->ip[3]);
    difference |= a->port ^ b->port;
    asm volatile("" : "+r"(difference));
    return difference == 0;
}

INLINE struct address read_address(volatile struct call *call, int is_v6) {
    struct address address = {.port = call->user_port};
    if (is_v6) {
        address.ip[0] = call->user_ip6[0];
        address.ip[1] = call->user_ip6[1];
        address.ip[2] = call->user_ip6[2];
        address.ip[3] = call->user_ip6[3];
    } else {
        ((u16 *)address.ip)[5] = 0xffff;
        address.ip[3] = call->user_ip4;
    }
    return address;
}

INLINE void write_address(volatile struct call *call, int is_v6, const struct address *address) {
    call->user_port = address->port;
    if (is_v6) {
        call->user_ip6[0] = address->ip[0];
        call->user_ip6[1] = address->ip[1];
        call->user_ip6[2] = address->ip[2];
        call->user_ip6[3] = address->ip[3];
    } else {
        call->user_ip4 = address->ip[3];
    }
}

// Returns the frontend that applies to a call to `key`, and turns `key` into that frontend's key.
INLINE struct frontend *find_frontend(volatile struct call *call, struct address *key, struct heartbeat *beat) {
    u64 cookie = namespace_cookie(call);
    struct client *client = map_lookup(&clients, &cookie);
    if (!client)
        return 0;
    key->protocol = call->protocol;
    struct frontend *frontend = map_lookup(&frontends, key);
    if (!frontend) {
        key->scope = client->scope;
        frontend = map_lookup(&frontends, key);
    }
    if (!frontend && client->scope == SCOPE_PODS && map_lookup(&nodes, key->ip)) {
        int is_v4 = (key->ip[0] | key->ip[1]) == 0;
        key->ip[0] = key->ip[1] = key->ip[3] = 0;
        key->ip[2] = is_v4 ? key->ip[2] : 0;
        key->scope = SCOPE_NODE_PORT;
        frontend = map_lookup(&frontends, key);
    }
    // The daemon is down, so the backends may have left and other pods may have got their addresses.
    if (!frontend || (frontend->has_fallback && monotonic_time() > beat->expiry))
        return 0;
    if (!frontend->is_cluster_ip || !(key->protocol == TCP ? client->bypasses_tcp : client->bypasses_udp))
        return frontend;
    return client->has_sidecar_user && (u32)current_user_and_group() == client->sidecar_user ? frontend : 0;
}

INLINE int pick_at_random(struct translation *choice, struct frontend *frontend) {
    struct position position = {.frontend = choice->frontend};
    u32 count = frontend->backends;
    if (count == 0)
        return 0;
    position.index = random_number() % count;
    struct address *backend = map_lookup(&backends, &position);
    // The daemon has just shortened the list.
    if (!backend) {
        position.index = 0;
        backend = map_lookup(&backends, &position);
    }
    if (!backend)
        return 0;
    choice->backend = *backend;
    return 1;
}

// Sets the backend of `choice`. Returns 0 if the frontend has none.
INLINE int pick_backend(volatile struct call *call, struct translation *choice, struct frontend *frontend) {
    u64 timeout = frontend->affinity_seconds * SECOND;
    if (timeout == 0)
        return pick_at_random(choice, frontend);
    // A hook sees no source address, but a pod is the only client in its network namespace.
    struct affinity_key key = {.cookie = namespace_cookie(call), .frontend = choice->frontend};
    struct affinity *known = map_lookup(&affinities, &key);
    u64 now = monotonic_time();
    if (known && known->expiry > now) {
        choice->backend = known->backend;
        if (map_lookup(&members, choice)) {
            known->expiry = now + timeout;
            return 1;
        }
    }
    if (!pick_at_random(choice, frontend))
        return 0;
    struct affinity new = {.expiry = now + timeout, .backend = choice->backend};
    map_update(&affinities, &key, &new, 0);
    return 1;
}

INLINE int refuse(void) {
    // Without this helper, which came with Linux 5.18, the caller gets EPERM.
    if (can_set_error)
        set_error(-ECONNREFUSED);
    return REFUSE;
}

INLINE int on_connect(volatile struct call *call, int is_v6) {
    struct heartbeat *beat = own_heartbeat();
    u32 protocol = call->protocol;
    if (!beat || (protocol != TCP && protocol != UDP))
        return PROCEED;
    struct address called = read_address(call, is_v6);
    struct translation choice = {.frontend = called};
    struct frontend *frontend = find_frontend(call, &choice.frontend, beat);
    if (!frontend) {
        // A UDP socket can be connected more than once.
        storage_delete(&peers, call->socket);
        return PROCEED;
    }
    struct translation *peer = storage_get(&peers, call->socket, 0, CREATE);
    // The daemon connects a UDP socket again when its backend may have left. If it has not, the socket keeps it.
    int stays = 0;
    if (peer && protocol == UDP && is_same(&peer->frontend, &called)) {
        choice.backend = peer->backend;
        stays = map_lookup(&members, &choice) != 0;
    }
    if (!stays && !pick_backend(call, &choice, frontend))
        return refuse();
    if (peer) {
        peer->frontend = called;
        peer->backend = choice.backend;
    }
    write_address(call, is_v6, &choice.backend);
    return PROCEED;
}

// These two functions are global, so that the verifier checks each loop once and not for every path that leads to it.

// Returns the index of the socket's flow to `called`, or else that of the flow which has been idle for longest.
__attribute__((noinline)) int flow_to(const struct flows *all, const struct address *called) {
    int idlest = 0;
    u64 oldest = ~0ULL;
    if (!all || !called)
        return 0;
    for (int index = 0; index < FLOWS; index++) {
        const struct flow *flow = &all->each[index];
        if (is_same(&flow->translation.frontend, called))
            return index;
        if (flow->last_sent < oldest) {
            oldest = flow->last_sent;
            idlest = index;
        }
    }
    return idlest;
}

// Returns the index of the flow that a datagram from `sender` belongs to, or -1. If the socket has called one backend
// through several frontends, that is the flow which has waited longest within the last second, or else the latest one.
__attribute__((noinline)) int flow_from(const struct flows *all, const struct address *sender, u64 now) {
    int found = -1;
    u64 best = 0;
    if (!all || !sender)
        return -1;
    for (int index = 0; index < FLOWS; index++) {
        const struct flow *flow = &all->each[index];
        if (!is_same(&flow->translation.backend, sender))
            continue;
        u64 waited = now - flow->unanswered_since;
        u64 rank = waited < SECOND ? now + waited + 1 : flow->last_sent;
        if (rank > best) {
            best = rank;
            found = index;
        }
    }
    return found;
}

INLINE int on_send(volatile struct call *call, int is_v6) {
    struct heartbeat *beat = own_heartbeat();
    if (!beat || call->protocol != UDP)
        return PROCEED;
    struct address called = read_address(call, is_v6);
    // A connected socket receives only from its peer, even if it names the destination again.
    struct translation *peer = storage_get(&peers, call->socket, 0, 0);
    if (peer && is_same(&peer->frontend, &called)) {
        write_address(call, is_v6, &peer->backend);
        return PROCEED;
    }
    u64 now = monotonic_time();
    struct translation choice = {.frontend = called};
    struct frontend *frontend = find_frontend(call, &choice.frontend, beat);
    struct flows *all = storage_get(&flows, call->socket, 0, frontend ? CREATE : 0);
    if (!all)
        return PROCEED;
    // A direct call needs a flow only if the reply could be taken for one from a frontend.
    if (!frontend && flow_from(all, &called, now) < 0)
        return PROCEED;
    struct flow *flow = &all->each[flow_to(all, &called) & (FLOWS - 1)];
    int is_known = is_same(&flow->translation.frontend, &called);
    choice.backend = frontend ? flow->translation.backend : called;
    if (frontend && (frontend->affinity_seconds || !is_known || !map_lookup(&members, &choice))) {
        if (!pick_backend(call, &choice, frontend))
            return refuse();
    }
    flow->translation.frontend = called;
    flow->translation.backend = choice.backend;
    flow->last_sent = now;
    if (!is_known || now - flow->unanswered_since >= SECOND)
        flow->unanswered_since = now;
    write_address(call, is_v6, &choice.backend);
    return PROCEED;
}

INLINE int show_peer(volatile struct call *call, int is_v6, const struct address *actual) {
    struct translation *peer = storage_get(&peers, call->socket, 0, 0);
    if (!peer || !is_same(&peer->backend, actual))
        return 0;
    write_address(call, is_v6, &peer->frontend);
    return 1;
}

INLINE int on_receive(volatile struct call *call, int is_v6) {
    struct address sender = read_address(call, is_v6);
    if (!own_heartbeat() || show_peer(call, is_v6, &sender))
        return PROCEED;
    struct flows *all = storage_get(&flows, call->socket, 0, 0);
    if (!all)
        return PROCEED;
    int index = flow_from(all, &sender, monotonic_time());
    if (index >= 0) {
        struct flow *flow = &all->each[index & (FLOWS - 1)];
        flow->unanswered_since = 0;
        write_address(call, is_v6, &flow->translation.frontend);
    }
    return PROCEED;
}

INLINE int on_peer_name(volatile struct call *call, int is_v6) {
    struct address actual = read_address(call, is_v6);
    if (own_heartbeat())
        show_peer(call, is_v6, &actual);
    return PROCEED;
}

#define HOOK(name, handler)                                                                  \
    SECTION("cgroup/" #name "4") int name##4(struct call *call) { return handler(call, 0); } \
    SECTION("cgroup/" #name "6") int name##6(struct call *call) { return handler(call, 1); }

HOOK(connect, on_connect)
HOOK(sendmsg, on_send)
HOOK(recvmsg, on_receive)
HOOK(getpeername, on_peer_name)

char licence[] SECTION("license") = "Apache-2.0";
