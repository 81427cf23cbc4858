// The activations between an expert's two matrices. torch/activation.py is their plain form.
#pragma once
#include "views.h"

// These let a NaN through, as fminf would not.
INLINE float at_most(float x, float limit) { return x > limit ? limit : x; }
INLINE float within(float x, float limit) { return x < -limit ? -limit : at_most(x, limit); }

// The C library's expf would keep the loops below from being vectorised.
INLINE float sigmoid(float x) {
    const float power = within(-x, 87);
    const float twos = __builtin_rintf(power * 1.44269504f);
    const float r = power - twos * 0.693359375f + twos * 2.12194440e-4f;
    const float series =
        1 + r * (1 + r * (0.5f + r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720))))));
    return 1 / (1 + series * as_float(bits_at(&(float){twos + 0x1p23f + 127}, 4) << 23));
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

// The values of `gate`, and those of `up`, lie `step` apart. The usual cases become vector instructions.
static void activate(Activation a, const float *gate, const float *up, int step, int width,
                     float *restrict out) {
    const int is_swiglu = a.gated && (a.function == SILU || a.function == SWIGLUOAI);
    if (is_swiglu && step == 1) {
        for (int i = 0; i < width; i++) out[i] = activated(SILU, &a, gate[i], up[i]);
    } else if (is_swiglu) {
        for (int i = 0; i < width; i++) out[i] = activated(SILU, &a, gate[2 * i], gate[2 * i + 1]);
    } else if (a.gated && a.function == GELU_TANH && step == 1) {
        for (int i = 0; i < width; i++) out[i] = activated(GELU_TANH, &a, gate[i], up[i]);
    } else {
        for (int i = 0; i < width; i++)
            out[i] = activated(a.function, &a, gate[i * step], a.gated ? up[i * step] : 1);
    }
}
