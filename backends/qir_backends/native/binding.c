/* The call from Python, at a tenth of the cost of one through ctypes.
 *
 * The program supplies OBJECT_BYTES, WORK, INPUTS, OUTPUTS, SMALL_BATCH, SAMPLES_A_RUN and
 * `ports`. */

#define LONG_WORK 1e6 /* operations; below this, letting other threads run costs too much */

/* The little that is needed of Python's and NumPy's stable ABIs, so that no header is. */
typedef struct {
    char head[OBJECT_BYTES - sizeof(void *)];
    void *type, *data;
    int rank;
    intptr_t *shape, *strides;
    void *base, *dtype;
    int flags;
} Array;
typedef struct {
    const char *name;
    void *(*function)(void *, Array *const *, intptr_t, void *);
    int flags;
    const char *doc;
} Method;
enum { FAST_WITH_KEYWORDS = 0x82, DENSE_AND_ALIGNED = 0x101, FLOAT32 = 11 };

struct {
    void *ndarray, *float32;
    void *(*save_thread)(void);
    void (*restore_thread)(void *);
    void (*drop)(void *);
    void *(*boolean)(long);
    void *(*pointer_of)(void *);
    void *(*item_of)(void *, intptr_t);
    void *(*call)(void *, Array *const *, size_t, void *);
    Array *(*new_array)(void *, int, intptr_t *, int, void *, void *, int, int, void *);
} qir_python;

static int fits(const Array *array, int port, intptr_t *samples)
{
    const int32_t *const shape = ports[port];
    if (array->type != qir_python.ndarray || array->rank != shape[0] + 1 ||
        ~array->flags & DENSE_AND_ALIGNED || (port < INPUTS && array->dtype != qir_python.float32))
        return 0;
    if (!port)
        *samples = array->shape[0];
    for (int axis = 1; axis < array->rank; axis++)
        if (array->shape[axis] != shape[axis])
            return 0;
    return array->shape[0] == *samples && *samples % SAMPLES_A_RUN == 0;
}

static int run(void *self, void *const *arrays, intptr_t samples)
{
    Team *const team = qir_python.pointer_of(qir_python.item_of(self, 0));
    recover_from_fork(team); /* while the interpreter's lock keeps other threads out */
    const intptr_t runs = samples / SAMPLES_A_RUN;
    void *const thread = runs * WORK > LONG_WORK ? qir_python.save_thread() : 0;
    const int accepted = run_batch(team, arrays, runs);
    if (thread)
        qir_python.restore_thread(thread);
    return accepted;
}

/* `fill(*inputs, *outputs)`: True if the inputs were dense float32 batches of the right shapes,
 * all finite, and the outputs have been written. */
static void *fill(void *self, Array *const *arguments, intptr_t count, void *names)
{
    void *arrays[INPUTS + OUTPUTS];
    intptr_t samples = 0;
    int good = count == INPUTS + OUTPUTS && !names;
    for (int port = 0; good && port < count; port++)
        if ((good = fits(arguments[port], port, &samples)))
            arrays[port] = arguments[port]->data;
    return qir_python.boolean(good && run(self, arrays, samples));
}

/* The result of one such input, if it is a small batch. Any other call goes to the fallback. */
static void *shortcut(void *self, Array *const *arguments, intptr_t count, void *names)
{
    intptr_t shape[sizeof ports[0] / sizeof ports[0][0]];
    if (INPUTS + OUTPUTS == 2 && count == 1 && !names && fits(arguments[0], 0, shape) &&
        shape[0] > 0 && shape[0] < SMALL_BATCH) {
        const int rank = ports[1][0] + 1;
        for (int axis = 1; axis < rank; axis++)
            shape[axis] = ports[1][axis];
        Array *const result =
            qir_python.new_array(qir_python.ndarray, rank, shape, FLOAT32, 0, 0, 0, 0, 0);
        if (!result || run(self, (void *[]){arguments[0]->data, result->data}, shape[0]))
            return result;
        qir_python.drop(result);
    }
    return qir_python.call(qir_python.item_of(self, 1), arguments, count, names);
}

/* The `self` of each is a tuple: the team's address, and the fallback or the owner. */
Method qir_fill = {"fill", fill, FAST_WITH_KEYWORDS, 0};
Method qir_shortcut = {"shortcut", shortcut, FAST_WITH_KEYWORDS, 0};
