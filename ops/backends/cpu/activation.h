// The activations between an expert's two matrices. torch/activation.py is their plain form.
#pragma once
#include <math.h>

#include "views.h"

// These let a NaN through, as fminf would not.
INLINE float at_most(float x, float limit) { return x > limit ? limit : x; }
INLINE float within(float x, float limit) { return x < -limit ? -limit : at_most(x, limit); }

// The C library's expf would keep the loops below from being vectorised.
INLINE float sigmoid(float x) {
    const float power = within(-x, 87), whole = __builtin_rintf(power * 1.44269504f);
    const float r = power - whole * 0.693359375f + whole * 2.12194440e-4f;
    const float series =
        1 + r * (1 + r * (0.5f + r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r / 720)))));
    return 1 / (1 + series * as_float((uint32_t)((int32_t)whole + 127) << 23));
}

INLINE float activated(Function function, const Activation *a, float gate, float up) {
    switch (function) {
    case GELU: return 0.5f * gate * erfcf(-0.70710678f * gate) * up;
    case GELU_TANH: return gate * sigmoid(1.59576912f * (gate + 0.044715f * gate * gate * gate)) * up;
    case RELU2: return (gate < 0 ? 0 : gate * gate) * up;
    case SWIGLUSTEP: return at_most(gate * sigmoid(gate), a->limit) * within(up, a->limit);
    case SITU:
        if (isfinite(a->up_limit)) up = a->up_limit * tanhf(up / a->up_limit);
        return a->limit * tanhf(gate / a->limit) * sigmoid(gate) * up;
    default:
        gate = at_most(gate, a->limit);
        return gate * sigmoid(a->alpha * gate) * (within(up, a->limit) + a->up_offset);
    }
}

static void activate(Activation a, const float *projected, int width, float *restrict out) {
    const int is_silu = a.function == SILU || a.function == SWIGLUOAI;
    if (a.gated && is_silu && a.interleaved)
        for (int i = 0; i < width; i++) out[i] = activated(SILU, &a, projected[2 * i], projected[2 * i + 1]);
    else if (a.gated && is_silu)
        for (int i = 0; i < width; i++) out[i] = activated(SILU, &a, projected[i], projected[width + i]);
    else
        for (int i = 0, step = 1 + a.interleaved, up = a.interleaved ? 1 : width; i < width; i++)
            out[i] = activated(a.function, &a, projected[i * step], a.gated ? projected[i * step + up] : 1);
}
