// A layer's experts as a graph of ggml's, on its CPU back end, built as llama.cpp builds it.
#include <ggml-alloc.h>
#include <ggml-backend.h>
#include <ggml-cpu.h>
#include <ggml.h>
#include <stdlib.h>
#include <string.h>

typedef struct ggml_tensor Tensor;

typedef struct {
    struct ggml_cgraph *graph;
    Tensor *x, *weights, *ids, *out;
} Layer;

static ggml_backend_t backend;
static ggml_backend_buffer_type_t repacking;
static ggml_gallocr_t allocator;  // as in llama.cpp, every layer's intermediate results share one buffer

void start(int threads) {
    backend = ggml_backend_cpu_init();
    ggml_backend_cpu_set_n_threads(backend, threads);
    allocator = ggml_gallocr_new(ggml_backend_cpu_buffer_type());

    ggml_backend_dev_t device = ggml_backend_get_device(backend);
    ggml_backend_dev_get_extra_bufts_t extra_types = ggml_backend_reg_get_proc_address(
        ggml_backend_dev_backend_reg(device), "ggml_backend_dev_get_extra_bufts");
    for (ggml_backend_buffer_type_t *type = extra_types(device); *type; type++)
        if (strstr(ggml_backend_buft_name(*type), "REPACK")) repacking = *type;
}

static struct ggml_context *new_context(void) {
    return ggml_init((struct ggml_init_params){.mem_size = 1 << 18, .no_alloc = true});
}

// A table that ggml reads where it is.
Tensor *plain_table(void *data, int type, int experts, int rows, int columns) {
    Tensor *table = ggml_new_tensor_3d(new_context(), type, columns, rows, experts);
    table->data = data;
    return table;
}

// A copy in the layout that llama.cpp prefers on this CPU, or NULL if the type has none.
Tensor *repacked_table(void *data, int type, int experts, int rows, int columns) {
    struct ggml_context *context = new_context();
    Tensor *table = ggml_new_tensor_3d(context, type, columns, rows, experts);
    ggml_backend_buffer_t buffer = ggml_backend_alloc_ctx_tensors_from_buft(context, repacking);
    if (!table->extra) {
        ggml_backend_buffer_free(buffer);
        return NULL;
    }
    ggml_backend_tensor_set(table, data, 0, ggml_nbytes(table));
    return table;
}

void free_table(Tensor *table) { ggml_backend_buffer_free(table->buffer); }

// `compute` points it at the caller's memory. Until then, any address keeps the allocator away from it.
static Tensor *borrowed(Tensor *tensor) {
    tensor->data = tensor;
    return tensor;
}

Layer *new_layer(Tensor *up, Tensor *down, int top_k, int tokens) {
    struct ggml_context *context = new_context();
    const int hidden = up->ne[0];
    Layer *layer = malloc(sizeof(Layer));
    layer->x = borrowed(ggml_new_tensor_3d(context, GGML_TYPE_F32, hidden, 1, tokens));
    layer->weights = borrowed(ggml_new_tensor_3d(context, GGML_TYPE_F32, 1, top_k, tokens));
    layer->ids = borrowed(ggml_new_tensor_2d(context, GGML_TYPE_I32, top_k, tokens));

    Tensor *middle = ggml_swiglu(context, ggml_mul_mat_id(context, up, layer->x, layer->ids));
    Tensor *results = ggml_mul(context, ggml_mul_mat_id(context, down, middle, layer->ids), layer->weights);
    Tensor *sum = NULL;
    for (int choice = 0; choice < top_k; choice++) {
        Tensor *one =
            ggml_view_2d(context, results, hidden, tokens, results->nb[2], choice * results->nb[1]);
        sum = sum ? ggml_add(context, sum, one) : one;
    }
    layer->out = borrowed(sum);
    layer->graph = ggml_new_graph(context);
    ggml_build_forward_expand(layer->graph, sum);
    ggml_gallocr_alloc_graph(allocator, layer->graph);
    return layer;
}

void compute(Layer *layer, float *x, float *weights, int *ids, float *out) {
    layer->x->data = x;
    layer->weights->data = weights;
    layer->ids->data = ids;
    layer->out->data = out;
    ggml_backend_graph_compute(backend, layer->graph);
}
