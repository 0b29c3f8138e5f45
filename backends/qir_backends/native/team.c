/* What `native` puts after a generated program: a team of threads that runs batches through it.
 *
 * The program supplies ARENA_BYTES, STATE_BYTES, AND_STATE, INPUTS, LAYERS, `layers`, `reset`,
 * `take_inputs` and `give_outputs`. If it has state, the samples of a batch are steps in time. */

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>

#define MOST_THREADS 64
#define SPINS 20000 /* before an idle thread sleeps or yields: some hundred microseconds */
#if defined(__x86_64__)
#define RELAX() __builtin_ia32_pause()
#else
#define RELAX() atomic_signal_fence(memory_order_seq_cst)
#endif

typedef struct Team Team;

/* A job has one share for each member. The caller takes over any share that its member has not
 * claimed in time, so a thread that is asleep or descheduled holds nothing up. */
typedef struct {
    _Alignas(128) atomic_ulong offered; /* 2 * job, plus 1 once the share is claimed */
    atomic_ulong finished;
    const Layer *layer; /* or none, for whole samples */
    _Alignas(128) Team *team;
    uint8_t *arena;
    pthread_t thread;
} Member;

struct Team {
    Member members[MOST_THREADS];
    int size, forks;
    unsigned long job;
    atomic_int sleepers, closing, refused;
    atomic_long next_sample;
    long samples;
    void *const *arrays;
    pthread_mutex_t in_use, nap;
    pthread_cond_t alarm;
    _Alignas(128) uint8_t state[STATE_BYTES + 1];
};

static int forks; /* that led to this process. A child has none of its parent's threads. */

static void count_fork(void)
{
    forks++;
}

static void watch_forks(void)
{
    pthread_atfork(0, 0, count_fork);
}

static void make_locks(Team *team)
{
    pthread_mutex_init(&team->in_use, 0);
    pthread_mutex_init(&team->nap, 0);
    pthread_cond_init(&team->alarm, 0);
}

static void run_sample(Team *team, uint8_t *arena, long sample, void (*run)(Team *, uint8_t *))
{
    if (take_inputs(arena, team->arrays, sample)) {
        atomic_store(&team->refused, 1);
        return;
    }
    run(team, arena);
    give_outputs(arena, team->arrays + INPUTS, sample);
}

static void run_alone(Team *team, uint8_t *arena)
{
    (void)team;
    for (const Layer *layer = layers; layer < layers + LAYERS; layer++)
        layer->run(arena, arena + layer->scratch, 0, layer->parts AND_STATE(team));
}

static int sharers(const Team *team, const Layer *layer)
{
    return layer && layer->threads < team->size ? layer->threads : team->size;
}

static void do_share(Team *team, const Layer *layer, long share, uint8_t *own)
{
    if (layer) {
        const long count = sharers(team, layer), parts = layer->parts;
        const int begin = (parts * share + count - 1) / count;
        const int end = (parts * (share + 1) + count - 1) / count;
        layer->run(team->members[0].arena, own + layer->scratch, begin, end AND_STATE(team));
        return;
    }
    for (long sample; (sample = atomic_fetch_add(&team->next_sample, 1)) < team->samples;)
        run_sample(team, own, sample, run_alone);
}

static int claim(Member *member, unsigned long offer)
{
    return !(offer & 1) && atomic_compare_exchange_strong(&member->offered, &offer, offer + 1);
}

static void *work(void *argument)
{
    Member *const self = argument;
    Team *const team = self->team;
    for (int idle = 0; !atomic_load(&team->closing);) {
        const unsigned long offer = atomic_load(&self->offered);
        if (claim(self, offer)) {
            do_share(team, self->layer, self - team->members, self->arena);
            atomic_store_explicit(&self->finished, offer, memory_order_release);
            idle = 0;
        } else if (++idle < SPINS) {
            RELAX();
        } else {
            pthread_mutex_lock(&team->nap);
            atomic_fetch_add(&team->sleepers, 1);
            if (atomic_load(&self->offered) & 1 && !atomic_load(&team->closing))
                pthread_cond_wait(&team->alarm, &team->nap);
            atomic_fetch_sub(&team->sleepers, 1);
            pthread_mutex_unlock(&team->nap);
            idle = 0;
        }
    }
    return 0;
}

static void wake(Team *team)
{
    pthread_mutex_lock(&team->nap);
    pthread_cond_broadcast(&team->alarm);
    pthread_mutex_unlock(&team->nap);
}

static void share_out(Team *team, const Layer *layer)
{
    const int count = sharers(team, layer);
    const unsigned long offer = team->job += 2;
    Member *const members = team->members;
    for (int i = 1; i < count; i++) {
        members[i].layer = layer;
        atomic_store(&members[i].offered, offer);
    }
    if (count > 1 && atomic_load(&team->sleepers))
        wake(team);
    do_share(team, layer, 0, members[0].arena);
    for (int i = 1; i < count; i++) {
        if (atomic_load(&members[i].offered) == offer && claim(&members[i], offer))
            do_share(team, layer, i, members[0].arena);
        else
            for (int spins = 0; atomic_load(&members[i].finished) != offer;)
                if (spins++ < SPINS)
                    RELAX();
                else
                    sched_yield();
    }
}

static void run_together(Team *team, uint8_t *arena)
{
    (void)arena;
    for (const Layer *layer = layers; layer < layers + LAYERS; layer++)
        share_out(team, layer);
}

/* A forked child has only the thread that forked, and another may have held the locks. */
static void recover_from_fork(Team *team)
{
    if (team->forks == forks)
        return;
    team->forks = forks;
    team->size = 1;
    make_locks(team);
}

/* Whether every input was finite. */
static int run_batch(Team *team, void *const *arrays, long samples)
{
    pthread_mutex_lock(&team->in_use);
    team->arrays = arrays;
    atomic_store_explicit(&team->refused, 0, memory_order_relaxed);
    team->samples = team->size > 1 && !STATE_BYTES ? samples - samples % team->size : 0;
    for (long step = 1; STATE_BYTES && step < samples; step++) /* bad data must leave no trace */
        if (take_inputs(team->members[0].arena, arrays, step))
            atomic_store(&team->refused, 1);
    if (team->samples) {
        atomic_store(&team->next_sample, 0);
        share_out(team, 0);
    }
    for (long sample = team->samples; sample < samples && !atomic_load(&team->refused); sample++)
        run_sample(team, team->members[0].arena, sample, team->size > 1 ? run_together : run_alone);
    const int accepted = !atomic_load(&team->refused);
    pthread_mutex_unlock(&team->in_use);
    return accepted;
}

/* Copy the state to `saved`, or restore it from `given`, or with neither reset it. The caller holds
 * the interpreter's lock. */
void qir_state(Team *team, void *saved, const void *given)
{
    recover_from_fork(team);
    pthread_mutex_lock(&team->in_use);
    if (saved || given)
        memcpy(saved ? saved : team->state, saved ? team->state : given, STATE_BYTES);
    else
        reset(team->state);
    pthread_mutex_unlock(&team->in_use);
}

void qir_close(Team *team)
{
    recover_from_fork(team);
    atomic_store(&team->closing, 1);
    wake(team);
    for (int i = 0; i < team->size; i++) {
        if (i)
            pthread_join(team->members[i].thread, 0);
        free(team->members[i].arena);
    }
    free(team);
}

/* A team of at most `threads`, or none if there is no memory for even one. */
Team *qir_open(int threads)
{
    const size_t page = 4096, bytes = (ARENA_BYTES + page - 1) / page * page;
    Team *const team = aligned_alloc(_Alignof(Team), sizeof(Team));
    if (!team)
        return 0;
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    memset(team, 0, sizeof(Team));
    team->forks = forks;
    make_locks(team);
    reset(team->state);
    for (; team->size < threads && team->size < MOST_THREADS; team->size++) {
        Member *const member = &team->members[team->size];
        member->team = team;
        atomic_store(&member->offered, 1);
        if (!(member->arena = aligned_alloc(page, bytes)))
            break;
        if (team->size && pthread_create(&member->thread, 0, work, member)) {
            free(member->arena);
            break;
        }
    }
    if (team->size)
        return team;
    free(team);
    return 0;
}

/* The seconds that each layer takes in one run, on whatever the arena holds. */
void qir_profile(Team *team, double *seconds)
{
    struct timespec before, after;
    clock_gettime(CLOCK_MONOTONIC, &before);
    for (int i = 0; i < LAYERS; i++, before = after) {
        share_out(team, &layers[i]);
        clock_gettime(CLOCK_MONOTONIC, &after);
        seconds[i] = (after.tv_sec - before.tv_sec) + 1e-9 * (after.tv_nsec - before.tv_nsec);
    }
}
