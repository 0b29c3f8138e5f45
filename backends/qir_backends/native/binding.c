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
    Array *(*new_array)(void *, int, const intptr_t *, int, void *, void *, int, int, void *);
    void *(*save_thread)(void);
    void (*restore_thread)(void *);
    void (*drop)(void *);
    void *(*boolean)(long);
    void *(*pointer_of)(void *);
    void *(*item_of)(void *, intptr_t);
    void *(*new_tuple)(intptr_t);
    int (*set_item)(void *, intptr_t, void *);
    void *(*call)(void *, Array *const *, size_t, void *);
} qir_python;

/* Whether `array` is a batch for `port`, or with `axes` 0 a single sample. The first port sets the
 * number of `samples`, and the others must match it. */
static int fits(const Array *array, int port, int axes, intptr_t *samples)
{
    const intptr_t *const shape = ports[port];
    if (array->type != qir_python.ndarray || array->rank != shape[0] + axes ||
        ~array->flags & DENSE_AND_ALIGNED || (port < INPUTS && array->dtype != qir_python.float32))
        return 0;
    const intptr_t count = axes ? array->shape[0] : 1;
    if (!port)
        *samples = count;
    for (int axis = 0; axis < shape[0]; axis++)
        if (array->shape[axes + axis] != shape[1 + axis])
            return 0;
    return count == *samples && count % SAMPLES_A_RUN == 0;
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
        if ((good = fits(arguments[port], port, 1, &samples)))
            arrays[port] = arguments[port]->data;
    return qir_python.boolean(good && run(self, arrays, samples));
}

/* New arrays for the outputs, as one or as a tuple; batches, or with `axes` 0 single samples. */
static void *new_results(int axes, intptr_t samples, void **data)
{
    void *results = OUTPUTS > 1 ? qir_python.new_tuple(OUTPUTS) : 0;
    for (int port = 0; port < OUTPUTS && (results || OUTPUTS == 1); port++) {
        intptr_t shape[sizeof *ports / sizeof **ports];
        memcpy(shape, ports[INPUTS + port], sizeof shape);
        const int rank = (int)shape[0] + axes;
        shape[0] = samples;
        Array *const result =
            qir_python.new_array(qir_python.ndarray, rank, shape + 1 - axes, FLOAT32, 0, 0, 0, 0, 0);
        if (!result) {
            qir_python.drop(results);
            return 0;
        }
        data[port] = result->data;
        if (OUTPUTS == 1)
            return result;
        qir_python.set_item(results, port, result);
    }
    return results;
}

/* The results of such inputs, if they are a sample or a small batch. Any other call goes to the
 * fallback. */
static void *shortcut(void *self, Array *const *arguments, intptr_t count, void *names)
{
    void *arrays[INPUTS + OUTPUTS];
    intptr_t samples = 0;
    int good = count == INPUTS && !names && arguments[0]->type == qir_python.ndarray;
    const int axes = good && arguments[0]->rank > ports[0][0];
    for (int port = 0; good && port < INPUTS; port++)
        if ((good = fits(arguments[port], port, axes, &samples)))
            arrays[port] = arguments[port]->data;
    if (good && samples > 0 && samples < SMALL_BATCH) {
        void *const results = new_results(axes, samples, arrays + INPUTS);
        if (!results || run(self, arrays, samples))
            return results;
        qir_python.drop(results);
    }
    return qir_python.call(qir_python.item_of(self, 1), arguments, count, names);
}

/* The `self` of each is a tuple: the team's address, and the fallback or the owner. */
Method qir_fill = {"fill", fill, FAST_WITH_KEYWORDS, 0};
Method qir_shortcut = {"shortcut", shortcut, FAST_WITH_KEYWORDS, 0};
