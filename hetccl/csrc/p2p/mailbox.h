/* A mailbox has one group's sends and receives, which are both called transfers.
 *
 * Two links join a pair of ranks. The control link carries only descriptors, with which the two
 * hosts match transfers and agree on their order (control.c). The data link then carries each
 * message as consecutive pieces, one in each slot (pieces.c). Any thread may move all transfers on
 * (progress.c), and none needs the GIL.
 *
 * docs/architecture.md has the protocol, and says when a stream may wait for a counter. */
#pragma once
#include "../guard.h"
#include "captured.h"
#include "copier.h"
#include "list.h"

enum {
    ANY_RANK = -1,
    /* A message of up to this size is short: it may be sent before a receive has claimed it. */
    EAGER_BYTES = 64 << 10,
    /* What keeping an early message costs, beside its data. */
    MESSAGE_OVERHEAD = 256,
    LOGGED_TRANSFERS = 512,
};

/* How long a channel may stand still before the sends behind it are spilled. */
#define STALL_NS (100 * MILLISECOND)

typedef enum {
    MADE, /* the mailbox does not know of it yet */
    POSTED,
    ISSUED,   /* all of its copies have been made, or given to the copier */
    ENQUEUED, /* the copier has put them all on a stream */
    ENDED,    /* nothing uses its tensor any more */
} Stage;

/* Whether a transfer with copies left to enqueue forbids the process's streams to wait for a
 * counter. Such a wait can block the driver, or the hardware queue that the copies need. */
typedef enum {
    NO_DEMAND,
    PATIENT,  /* a receive: only if queues are few, since its sender can otherwise spill */
    PRESSING, /* a send, or a receive that has made its promise: always */
    DEMANDS,
} Demand;

typedef struct Message Message;

typedef struct {
    bool sends;
    int peer; /* ANY_RANK until a message matches such a receive */
    int64_t tag;
    Place data;
    uint64_t bytes;
    Mark start; /* where the caller's stream has finished with the tensor */
    /* For a captured transfer, whose start is its kernel's, with the replay as the value. */
    Placement *placement;

    /* The caller leaves the rest zero. */
    _Atomic Stage stage;
    atomic_bool has_failed;
    Node in_mailbox, in_queue;
    uint64_t number;  /* of a send's offer */
    uint64_t moved;   /* the bytes that have been issued */
    Message *message; /* the one that matches a receive, until that is issued */
    /* Whether it has its place in the order of the data link, or has asked for one by a claim. */
    bool is_placed;
    bool is_awaited; /* a caller stays in wait() until it is enqueued */
    /* Both ends set these two, for a receive and its send. The first says that the receive is
     * awaited. The second adds that no later collective can keep its copies from running. */
    bool is_urged, is_promised;
    bool is_timed; /* wait() has returned before its end, so the mailbox must time it out */
    bool is_heir;  /* it is the mailbox's own, and sends the rest of a message that was spilled */
    bool uses_stream;
    uint32_t collectives; /* how many the process had enqueued when it was posted */
    /* When it was last known to be moving, apart from what the data link shows. */
    int64_t moved_at;
    int64_t made_at;
    /* How long a caller, or a graph's kernel, has waited for it; and the part of that time which
     * has been added to its link's counts. */
    int64_t waited_ns, counted_ns;
    char *memory; /* what to free when it ends */
    Demand demand;
    uint64_t last_operation; /* its last call, by the copier's count */
    Mark end;                /* where the stream or the pump has finished with the tensor */
} Transfer;

/* A message that a peer has offered, from the receiver's side. */
struct Message {
    Node in_unmatched, in_queue;
    int peer;
    int64_t tag;
    uint64_t bytes, number, moved;
    uint64_t address;  /* where the sender's process has it, if the receiver may read it there */
    bool is_started;   /* its pieces have their place in the data link */
    bool is_on_credit; /* it was started without a claim, and its credit has not been returned */
    bool is_kept;      /* it lies whole at `kept`, from the mark `kept_at` on */
    bool is_dropped;   /* its receive has failed */
    Transfer *receive;
    Transfer *own_send; /* if this rank has sent it to itself */
    Place kept;
    Mark kept_at;
};

/* One direction of the traffic with one peer. */
typedef struct {
    uint64_t stream; /* on a device rank: the stream that makes this direction's copies */
    Mark last_mark;  /* a word that this stream sets after a copy that uses no slot */
    uint64_t slots_base;
    Mark last_start; /* the last point of a caller's stream that this stream was told to wait for */
    Mark last_captured; /* where a graph's kernel has handed over all of its pieces */
    /* The sum of the channel's two counters, and when that last changed. */
    uint32_t counted;
    int64_t moved_at;
} Direction;

/* What Python knows of a peer, once both links to it exist. A rank has none to itself. */
typedef struct {
    Link *control, *data;
    uint64_t shift; /* as in Mark, for the data link's counters */
    bool is_abroad; /* whether the peer is in another domain */
    bool has_device, has_mover;
    bool allows_waits; /* whether a stream may wait for the data link's counters */
    int pid;           /* of a process whose memory this one may read, or 0 */
    Direction tx, rx;
} Route;

typedef struct {
    Node in_mailbox;
    int rank;
    bool is_attached;
    Route route;

    /* A send passes from `unoffered` to `outgoing`. Unless it starts with its offer, it waits in
     * one of the three lists between. */
    Node unoffered, offered_short, offered_long, claimed, outgoing;
    uint64_t posted_sends, offers_sent;
    int64_t credit; /* the bytes that may still be started without a claim */
    bool must_spill;
    int64_t read_at; /* when the peer last said that it is reading from this process's memory */

    /* Messages that have not been started, and those that have, in the data link's order. */
    Node offered, incoming;
    /* Receives with something to tell the sender, and those that read the sender's memory. */
    Node answering, reading;
    uint64_t offers_received;
    int64_t owed_credit;
    int64_t stalled_at; /* since when the device has not emptied a full slot, or 0 */
} Peer;

/* Why the mailbox itself has failed its group. */
typedef enum { NO_FAULT, WRONG_SIZE, WRONG_PROTOCOL, OUT_OF_MEMORY, DEVICE_ERROR } FaultKind;

typedef struct {
    FaultKind kind;
    int peer;
    int64_t tag;
    uint64_t sent, expected;
} Fault;

typedef struct {
    uint64_t crossed, staged, spilled;
} Totals;

/* A transfer that has succeeded, for dumps. */
typedef struct {
    bool sends;
    int peer;
    int64_t tag;
    uint64_t bytes;
    int64_t made_at, ended_at, waited_ns;
} LoggedTransfer;

typedef struct {
    Guard *guard;
    int rank, ranks;
    Copier copier;
    bool waits_wrap;       /* whether a stream's wait is right across a counter's wrap */
    bool isolates_streams; /* whether a stream that waits leaves the other streams running */
    bool callers_issue;    /* whether a caller's thread may make the device's calls */
    bool may_spin;

    pthread_mutex_t lock;
    atomic_int lock_wanted;
    pthread_mutex_t start_lock; /* keeps the marks on a caller's stream in order */
    Peer **peers;               /* by rank; NULL if there has been no traffic */
    Node all_peers;
    Node transfers;  /* all that have not ended, in the order of their posting */
    Node posted;     /* receives that no message matches yet */
    Node unmatched;  /* messages that no receive matches yet */
    Node collecting; /* receives whose messages are kept */
    Node finishing;  /* transfers that have been issued */
    Counter endings; /* advanced whenever a transfer fails or ends */
    Totals totals;
    Fault fault;
    int64_t failed_at;
    uint32_t releases;
    bool has_captured; /* whether any transfer has had a placement */

    /* progress.c uses these to share the work out among threads. */
    int moving_threads;
    int64_t left_at, posted_at;
    Counter wakeups;
    bool is_closed;

    uint64_t succeeded; /* how many transfers have, of which `log` has the latest */
    LoggedTransfer log[LOGGED_TRANSFERS];
} Mailbox;

/* One pass over all transfers, by one thread. */
typedef struct {
    bool is_brief;     /* it must make no long copy, since its caller is only posting */
    Transfer *goal;    /* what its caller is waiting for, or NULL */
    bool stays;        /* the caller waits with no limit of its own */
    bool only_orders;  /* it goes on once `goal` is enqueued, and has its stream follow that */
    bool allows_waits; /* the process's collectives let a stream wait for a counter */
    int64_t now;
    bool moved; /* set by the pass if it got anything done */
    bool polls; /* set by the pass if it awaits a stream, which wakes no thread */
} Pass;

/* Whoever calls a function on a mailbox must hold its lock. progress.c has these first ones, which
 * release the lock while they wait. */

void mailbox_lock(Mailbox *box);
void mailbox_unlock(Mailbox *box);
/* Both make a brief pass, and leave what remains to the mailbox's threads. The first posts. */
void mailbox_start(Mailbox *box, Transfer *transfer);
void mailbox_refresh(Mailbox *box);
/* Moves transfers on until `pass.goal` has ended or failed, for at most `ns`. */
void mailbox_wait(Mailbox *box, Pass pass, int64_t ns);
/* The body of a thread that moves transfers on while no caller does. */
void mailbox_serve(Mailbox *box);
/* Ends those threads, unless work is left. Returns whether it has. */
bool mailbox_close(Mailbox *box);

/* mailbox.c has these. */

/* `peers` must have room for every rank. */
void mailbox_init(Mailbox *box, Guard *guard, Peer **peers, int rank, int ranks);
void mailbox_free(Mailbox *box);
void mailbox_attach(Mailbox *box, int rank, Route route);
/* Counts a post on the caller's stream, and has that stream set the transfer's start. The count is
 * in the word after the start's. This alone is called without the lock. */
void mailbox_mark_start(Mailbox *box, Transfer *transfer, uint64_t stream);
void mailbox_post(Mailbox *box, Transfer *transfer);
void mailbox_pass(Mailbox *box, Pass *pass);
/* Fails a transfer that has not been issued, and no other. */
void mailbox_abandon(Mailbox *box, Transfer *transfer);
/* Records the first fault, and fails the guard. */
void mailbox_fail(Mailbox *box, Fault fault);

/* Matches a new message with a posted receive, or else keeps it for a later one. */
void message_arrive(Mailbox *box, Message *message);
/* Frees a message, and returns its credit to the sender. */
void message_free(Mailbox *box, Message *message);
/* Counts the memory of a message that is now kept, and returns its credit if there is room. */
void message_keep(Mailbox *box, Message *message);
void transfer_issue(Mailbox *box, Transfer *transfer);
void transfer_set_demand(Transfer *transfer, Demand demand);
/* When the transfer last moved, or the messages ahead of it in the data link did; or else 0. */
int64_t transfer_moved_at(const Mailbox *box, const Transfer *transfer);
/* Whether a transfer may take its place in the data link's order, and so hold up later ones. */
bool transfer_may_go(Mailbox *box, const Transfer *transfer, Pass *pass);
/* Whether every other transfer that lacks a place in the same channel was posted later, and on the
 * same stream. */
bool transfer_is_next(Mailbox *box, const Transfer *transfer);

/* How many of the process's transfers have a demand. */
extern atomic_int demands[DEMANDS];
/* The most memory that the process's early messages may take, beyond each link's credit. */
extern _Atomic int64_t early_limit;
/* For a forked child, which has none of its parent's transfers. */
void mailbox_forget_all(void);

static inline uint64_t short_bytes(const Peer *peer) {
    size_t slot = peer->route.data->slot_bytes;
    return slot < EAGER_BYTES ? slot : EAGER_BYTES;
}

/* The credit with which a link begins. It is twice what the ring holds, so that the receiver can
 * return it half at a time. */
static inline int64_t full_credit(const Peer *peer) {
    return 2 * RING_SLOTS * (int64_t)(short_bytes(peer) + MESSAGE_OVERHEAD);
}

/* control.c has these, and pieces.c the rest. */
void control_read(Mailbox *box, Peer *peer, Pass *pass);
void control_write(Mailbox *box, Peer *peer, Pass *pass);

void pieces_send(Mailbox *box, Peer *peer, Pass *pass);
void pieces_receive(Mailbox *box, Peer *peer, Pass *pass);

/* The size of all but the last of a message's pieces. */
uint64_t piece_bytes(uint64_t slot_bytes, uint64_t total);
/* Adds bytes that a transfer moves through the data link to the totals. */
void count_piece(Mailbox *box, const Peer *peer, const Transfer *transfer, uint64_t bytes);

/* captured.c has these. The first fills in what an entry needs to know of the link to `rank`. */
void captured_describe(const Mailbox *box, int rank, CapturedTransfer *entry);
/* Both issue a transfer: they give its kernel the channel's next slots, or its kept message. */
void captured_grant_pieces(Mailbox *box, Peer *peer, Transfer *transfer, Pass *pass);
void captured_grant_kept(Mailbox *box, Transfer *receive, Pass *pass);
/* Fails the guard if a kernel has waited too long for its peer, since no caller does wait. */
void captured_time_out(Mailbox *box, const Pass *pass);

/* copies.c has the copies that use no slot. */
void read_from_sender(Mailbox *box, Peer *peer, Pass *pass);
void collect_kept(Mailbox *box, Pass *pass);
void spill_sends(Mailbox *box, Peer *peer, Pass *pass);
/* A host copy, which the thread pool shares if it is long. */
void copy_bytes(char *target, char *source, size_t bytes, bool bypasses_cache);
/* Has a direction's stream set its word after the copies so far, and returns that mark. */
Mark mark_stream(Mailbox *box, Direction *direction);
