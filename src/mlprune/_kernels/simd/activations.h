/* Vectorized activations and their first and second derivatives, accurate to a few ulps. */

/* Chebyshev approximations, with the highest power first:
 *   EXP_COEFFICIENTS:  (exp(r) - 1 - r) / r^2, for |r| <= log(2) / 2;
 *   ERFC_COEFFICIENTS: exp(z^2) erfc(z) / 2 as a function of (z - 3) / (z + 3), for 0 <= z <= 6.
 * LOG2_HIGH + LOG2_LOW is log(2). */
#if REAL_BYTES == 4
enum { MANTISSA_BITS = 23, EXPONENT_BIAS = 127, ATANH_TERMS = 7 };
static const real EXP_LIMIT = 87;
static const real TANH_LIMIT = 10;
static const real LOG2_HIGH = 0.693359375;
static const real LOG2_LOW = -2.1219444005469058e-4;
static const real EXP_COEFFICIENTS[] = {
    0.00139261761, 0.00836317307, 0.0416665547, 0.16666577, 0.5};
static const real ERFC_COEFFICIENTS[] = {
    -0.000172238072, 0.000546005024, 0.00220208298,
    -0.0122216899,   0.0358169236,   -0.0750574236,
    0.122802768,     -0.163116777,   0.0895005685};
#else
enum { MANTISSA_BITS = 52, EXPONENT_BIAS = 1023, ATANH_TERMS = 16 };
static const real EXP_LIMIT = 708;
static const real TANH_LIMIT = 20;
static const real LOG2_HIGH = 0.6931471803691238;
static const real LOG2_LOW = 1.9082149292705877e-10;
static const real EXP_COEFFICIENTS[] = {
    2.0914679376583935e-9, 2.5105206373957011e-8,  2.7557273661348636e-7, 2.7557255425746434e-6,
    2.4801587325533364e-5, 0.00019841269874800492, 0.0013888888888883752, 0.0083333333333261409,
    0.04166666666666667,   0.16666666666666671,    0.5};
static const real ERFC_COEFFICIENTS[] = {
    -2.4010113618755866e-8, -1.2950585920680187e-7,  -1.1999489606112859e-7, 6.5364132826109294e-7,
    1.0605457078154557e-6,  -3.9995401574388687e-6,  -6.4336551366314488e-6, 3.2029886167079719e-5,
    2.262854319499796e-5,   -0.00029853107419150453, 0.00035387311731279853, 0.0021345681671412514,
    -0.01219624965361593,   0.035832918599118575,    -0.075057968250531096,  0.12280190085616278,
    -0.16311678002151756,   0.08950057559069498};
#endif

#define INVERSE_LOG2 1.4426950408889634
#define INVERSE_SQRT_2 0.70710678118654752
#define INVERSE_SQRT_2_PI 0.39894228040143268
#define SQRT_8_OVER_PI 1.5957691216057308
#define GELU_TANH_CUBIC 0.044715
#define ERFC_LIMIT 6

#define EVALUATE_POLYNOMIAL(coefficients, x) \
    evaluate_polynomial(coefficients, sizeof coefficients / sizeof *coefficients, x)

/* Evaluate the even and the odd powers as two Horner chains, which halves the latency. */
INLINE vec evaluate_polynomial(const real *coefficients, const int term_count, vec x) {
    const vec square = x * x;
    vec chains[2] = {broadcast(coefficients[0]), broadcast(coefficients[1])};
    UNROLL for (int term = 2; term < term_count; term++) {
        chains[term % 2] = chains[term % 2] * square + coefficients[term];
    }
    return chains[term_count % 2] * x + chains[1 - term_count % 2];
}

/* Return r and set `power` such that exp(x) = power * exp(r), for |x| <= EXP_LIMIT. */
INLINE vec reduce_exp_argument(vec x, vec *power) {
    /* Adding this constant rounds to an integer and leaves the biased exponent in the low bits. */
    const real rounding_constant = 1.5 * ((lane_int)1 << MANTISSA_BITS) + EXPONENT_BIAS;
    const vec shifted = x * (real)INVERSE_LOG2 + rounding_constant;
    const vec exponent = shifted - rounding_constant;
    *power = (vec)((uint_vec)shifted << MANTISSA_BITS);
    return x - exponent * LOG2_HIGH - exponent * LOG2_LOW;
}

/* Return f and set `power` such that exp(x) = power * (1 + f). */
INLINE vec decompose_exp(vec x, vec *power) {
    const vec r = reduce_exp_argument(x, power);
    return r + r * r * EVALUATE_POLYNOMIAL(EXP_COEFFICIENTS, r);
}

/* Return exp(x), for x <= 0. */
INLINE vec compute_exp_nonpositive(vec x) {
    vec power;
    vec fraction = decompose_exp(vector_max(broadcast(-EXP_LIMIT), x), &power);
    return power * fraction + power;
}

INLINE vec compute_expm1(vec x) {
    vec power;
    vec fraction = decompose_exp(x, &power);
    return power * fraction + (power - 1);
}

/* Return log(1 + u) = 2 atanh(u / (2 + u)), for 0 <= u <= 1. */
INLINE vec compute_log1p(vec u) {
    const vec s = u / (2 + u);
    const vec square = s * s;
    vec series = broadcast(0);
    UNROLL for (int term = ATANH_TERMS - 1; term >= 0; term--) {
        series = series * square + (real)2 / (2 * term + 1);
    }
    return series * s;
}

INLINE vec compute_tanh(vec x) {
#if REAL_BYTES == 4
    /* A minimax rational approximation of tanh(x) / x in x^2. It reaches 1 before TANH_LIMIT. */
    const vec s = vector_min(broadcast(TANH_LIMIT * TANH_LIMIT), x * x);
    const vec numerator =
        (((1.34198263e-8f * s + 2.06612655e-5f) * s + 0.00349899624f) * s + 0.133839804f) * s + 1;
    const vec denominator =
        (((7.80473111e-7f * s + 0.000329103865f) * s + 0.025890207f) * s + 0.467173019f) * s + 1;
    return vector_max(broadcast(-1), vector_min(broadcast(1), x * numerator / denominator));
#else
    /* The [6/6] Pade approximant is exp(r) = (even + odd) / (even - odd), so the exponential and
     * tanh need only one division together. */
    vec power;
    vec magnitude = vector_min(broadcast(TANH_LIMIT), vector_abs(x));
    const vec r = reduce_exp_argument(magnitude + magnitude, &power);
    const vec s = r * r;
    const vec even = ((s + 840) * s + 75600) * s + 665280;
    const vec odd = ((42 * s + 10080) * s + 332640) * r;
    const vec numerator = (power - 1) * (even + odd) + (odd + odd);
    const vec abs_tanh = numerator / (numerator + 2 * (even - odd));
    return (vec)((mask)abs_tanh | ((mask)x & make_sign_mask()));
#endif
}

typedef struct {
    vec value;
    vec derivative;
    vec second_derivative;
} ActivationResult;

INLINE ActivationResult evaluate_logistic(vec x) {
    const vec exponential = compute_exp_nonpositive(-vector_abs(x));
    const vec upper = 1 / (1 + exponential); /* logistic(|x|) */
    const vec lower = exponential * upper;   /* logistic(-|x|) */
    const vec value = select_lanes(x < 0, lower, upper);
    const vec derivative = lower * upper;
    return (ActivationResult){
        .value = value,
        .derivative = derivative,
        .second_derivative = derivative * (1 - 2 * value),
    };
}

/* Evaluate x * gate(x) by the product rule, from the gate's value and derivatives. */
INLINE ActivationResult apply_gate(vec x, vec gate, vec derivative, vec second_derivative) {
    return (ActivationResult){
        .value = x * gate,
        .derivative = gate + x * derivative,
        .second_derivative = 2 * derivative + x * second_derivative,
    };
}

INLINE ActivationResult evaluate_activation(const enum activation kind, real parameter, vec x) {
    const vec zero = broadcast(0);
    const vec one = broadcast(1);
    switch (kind) {
    case TANH: {
        const vec value = compute_tanh(x);
        const vec derivative = 1 - value * value;
        return (ActivationResult){
            .value = value,
            .derivative = derivative,
            .second_derivative = -2 * value * derivative,
        };
    }
    case LOGISTIC:
        return evaluate_logistic(x);
    case RELU:
        return (ActivationResult){
            .value = vector_max(zero, x),
            .derivative = apply_mask(x > 0, one),
            .second_derivative = zero,
        };
    case LEAKY_RELU: {
        const vec derivative = select_lanes(x > 0, one, broadcast(parameter));
        return (ActivationResult){
            .value = x * derivative,
            .derivative = derivative,
            .second_derivative = zero,
        };
    }
    case ELU: {
        const vec negative_value =
            parameter * compute_expm1(vector_max(broadcast(-EXP_LIMIT), vector_min(zero, x)));
        const vec negative_derivative = negative_value + parameter;
        return (ActivationResult){
            .value = select_lanes(x > 0, x, negative_value),
            .derivative = select_lanes(x > 0, one, negative_derivative),
            .second_derivative = apply_mask(x <= 0, negative_derivative),
        };
    }
    case SOFTPLUS: {
        const vec scaled = parameter * x;
        const vec tail = compute_log1p(compute_exp_nonpositive(-vector_abs(scaled)));
        const ActivationResult logistic = evaluate_logistic(scaled);
        return (ActivationResult){
            .value = vector_max(zero, x) + tail * (1 / parameter),
            .derivative = logistic.value,
            .second_derivative = parameter * logistic.derivative,
        };
    }
    case GELU: {
        const vec z = vector_min(broadcast(ERFC_LIMIT), vector_abs(x) * (real)INVERSE_SQRT_2);
        const vec gaussian = compute_exp_nonpositive(x * x * (real)-0.5);
        const vec tail = gaussian * EVALUATE_POLYNOMIAL(ERFC_COEFFICIENTS, (z - 3) / (z + 3));
        const vec density = gaussian * (real)INVERSE_SQRT_2_PI;
        return apply_gate(x, select_lanes(x < 0, tail, 1 - tail), density, -x * density);
    }
    case GELU_TANH: {
        const real linear = SQRT_8_OVER_PI;
        const real cubic = SQRT_8_OVER_PI * GELU_TANH_CUBIC;
        const vec inner_derivative = linear + 3 * cubic * x * x;
        const ActivationResult gate = evaluate_logistic(x * (linear + cubic * x * x));
        return apply_gate(x, gate.value, gate.derivative * inner_derivative,
                          gate.second_derivative * inner_derivative * inner_derivative +
                              gate.derivative * (6 * cubic) * x);
    }
    case SILU: {
        const ActivationResult gate = evaluate_logistic(x);
        return apply_gate(x, gate.value, gate.derivative, gate.second_derivative);
    }
    default:
        return (ActivationResult){.value = x, .derivative = one, .second_derivative = zero};
    }
}

INLINE void activate_nodes(const enum activation kind, real parameter, real *values,
                           real *derivatives, real *second_derivatives, ptrdiff_t node_count,
                           ptrdiff_t sample_count) {
    for (ptrdiff_t start = 0; start < node_count * TILE_SAMPLES; start += TILE_SAMPLES) {
        for (ptrdiff_t i = start; i < start + sample_count; i += LANES) {
            const ActivationResult result = evaluate_activation(kind, parameter, load(values + i));
            store(values + i, result.value);
            if (derivatives) {
                store(derivatives + i, result.derivative);
            }
            if (second_derivatives) {
                store(second_derivatives + i, result.second_derivative);
            }
        }
    }
}

static void apply_softmax(real *values, ptrdiff_t node_count, ptrdiff_t sample_count) {
    for (real *samples = values; samples < values + sample_count; samples += LANES) {
        const ptrdiff_t end = node_count * TILE_SAMPLES;
        vec max_logit = load(samples);
        vec total = broadcast(0);
        for (ptrdiff_t i = 0; i < end; i += TILE_SAMPLES) {
            max_logit = vector_max(max_logit, load(samples + i));
        }
        for (ptrdiff_t i = 0; i < end; i += TILE_SAMPLES) {
            const vec exponential = compute_exp_nonpositive(load(samples + i) - max_logit);
            store(samples + i, exponential);
            total += exponential;
        }
        const vec inverse_total = 1 / total;
        for (ptrdiff_t i = 0; i < end; i += TILE_SAMPLES) {
            store(samples + i, load(samples + i) * inverse_total);
        }
    }
}

static void apply_activation(enum activation kind, double parameter, void *values,
                             void *derivatives, void *second_derivatives, ptrdiff_t node_count,
                             ptrdiff_t sample_count) {
/* A constant `kind` specializes the inlined loop. */
#define ACTIVATION_CASE(name)                                                                \
    case name:                                                                               \
        activate_nodes(name, parameter, values, derivatives, second_derivatives, node_count, \
                       sample_count);                                                        \
        break
    switch (kind) {
        ACTIVATION_CASE(IDENTITY);
        ACTIVATION_CASE(TANH);
        ACTIVATION_CASE(LOGISTIC);
        ACTIVATION_CASE(RELU);
        ACTIVATION_CASE(LEAKY_RELU);
        ACTIVATION_CASE(ELU);
        ACTIVATION_CASE(SOFTPLUS);
        ACTIVATION_CASE(GELU);
        ACTIVATION_CASE(GELU_TANH);
        ACTIVATION_CASE(SILU);
    case SOFTMAX:
        apply_softmax(values, node_count, sample_count);
        break;
    }
}
