// A layer's experts as a graph of ggml's, on its CPU back end.
#include <ggml-backend.h>
#include <ggml.h>

static ggml_backend_t backend;

void start(int threads) {
    backend = ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, NULL);
    ggml_backend_reg_t registry = ggml_backend_dev_backend_reg(ggml_backend_get_device(backend));
    ((ggml_backend_set_n_threads_t)ggml_backend_reg_get_proc_address(registry, "ggml_backend_set_n_threads"))(
        backend, threads);
}

static struct ggml_tensor *over(struct ggml_context *context, void *data, int type, int a, int b, int c) {
    ggml_set_no_alloc(context, true);
    struct ggml_tensor *tensor = ggml_new_tensor_3d(context, type, a, b, c);
    ggml_set_no_alloc(context, false);
    tensor->data = data;
    return tensor;
}

struct ggml_cgraph *layer(int type, void *up, void *down, float *x, float *weights, int *ids, float *out,
                          int experts, int hidden, int width, int top_k, int tokens) {
    struct ggml_context *c = ggml_init((struct ggml_init_params){.mem_size = 4 << 20});
    struct ggml_tensor *chosen = over(c, ids, GGML_TYPE_I32, top_k, tokens, 1), *y, *sum = NULL;
    y = over(c, x, GGML_TYPE_F32, hidden, 1, tokens);
    y = ggml_swiglu(c, ggml_mul_mat_id(c, over(c, up, type, hidden, 2 * width, experts), y, chosen));
    y = ggml_mul_mat_id(c, over(c, down, type, width, hidden, experts), y, chosen);
    y = ggml_mul(c, y, over(c, weights, GGML_TYPE_F32, 1, top_k, tokens));
    for (int i = 0; i < top_k; i++) {
        struct ggml_tensor *one = ggml_view_2d(c, y, hidden, tokens, y->nb[2], i * y->nb[1]);
        sum = sum ? ggml_add(c, sum, one) : one;
    }
    sum->data = out;
    struct ggml_cgraph *graph = ggml_new_graph(c);
    ggml_build_forward_expand(graph, sum);
    return graph;
}

void compute(struct ggml_cgraph *graph) { ggml_backend_graph_compute(backend, graph); }
