/* The optimizers' formulas, each written once for every row type. They are Keras's.
 * `w` is a row's weights, `s` its slots one after another, and `g` its summed gradient. */

/* Ftrl is unbounded, as it divides by a sum that may be tiny. */
#define FORMULAS(X)          \
    X(sgd, true)             \
    X(adagrad, true)         \
    X(rowwise_adagrad, true) \
    X(adadelta, true)        \
    X(adam, true)            \
    X(adamax, true)          \
    X(nadam, true)           \
    X(rmsprop, true)         \
    X(ftrl, false)

#define NUMBER(name, is_bounded) NUMBER_##name,
enum { FORMULAS(NUMBER) };
#define DESCRIBE(name, is_bounded) {#name, NUMBER_##name, is_bounded},
static const ev_formula formulas[] = {FORMULAS(DESCRIBE){0}};

/* The settings, and all that depends only on the step, rounded once. */
typedef struct {
    REAL rate, weight_decay, epsilon, momentum, rho, rho_rest, beta_2, beta_1_rest, beta_2_rest;
    REAL adam_rate, bias_1, bias_2, nadam_momentum, nadam_gradient;
    REAL l1, l2, l2_shrinkage;
    double power;
    bool has_momentum, nesterov, amsgrad, centered;
} rule;

/* By multiplication alone, so that no math library has a say in the bits. */
static double power_of(double base, uint64_t exponent)
{
    double result = 1;
    for (; exponent; exponent >>= 1, base *= base)
        if (exponent & 1) result *= base;
    return result;
}

static void schedule_nadam(rule *r, double beta_1, uint64_t t)
{
    const double decay = 0.96;
    double product = 1, decayed = 1;
    for (uint64_t i = 0; i < t && product > 1e-20; i++)
        product *= beta_1 * (1 - 0.5 * (decayed *= decay));
    double now = beta_1 * (1 - 0.5 * power_of(decay, t));
    double next = beta_1 * (1 - 0.5 * power_of(decay, t + 1));
    r->nadam_momentum = (REAL)(next / (1 - product * next));
    r->nadam_gradient = (REAL)((1 - now) / (1 - product));
}

static rule rule_of(const ev_step *step)
{
    const ev_optimizer *o = &step->layout->optimizer;
    double rate = step->learning_rate;
    double bias_1 = 1 - power_of(o->beta_1, step->t), bias_2 = 1 - power_of(o->beta_2, step->t);
    rule r = {
        .rate = (REAL)rate,
        .weight_decay = (REAL)o->weight_decay,
        .epsilon = (REAL)o->epsilon,
        .momentum = (REAL)o->momentum,
        .rho = (REAL)o->rho,
        .rho_rest = (REAL)(1 - o->rho),
        .beta_2 = (REAL)o->beta_2,
        .beta_1_rest = (REAL)(1 - o->beta_1),
        .beta_2_rest = (REAL)(1 - o->beta_2),
        .adam_rate = (REAL)(rate * __builtin_sqrt(bias_2) / bias_1),
        .bias_1 = (REAL)bias_1,
        .bias_2 = (REAL)bias_2,
        .l1 = (REAL)o->l1_regularization_strength,
        .l2 = (REAL)(o->l2_regularization_strength + (rate > 0 ? o->beta / (2 * rate) : 0)),
        .l2_shrinkage = (REAL)o->l2_shrinkage_regularization_strength,
        .power = -o->learning_rate_power,
        .has_momentum = o->momentum > 0,
        .nesterov = o->nesterov,
        .amsgrad = o->amsgrad,
        .centered = o->centered,
    };
    if (step->formula->number == NUMBER_nadam) schedule_nadam(&r, o->beta_1, step->t);
    return r;
}

#define FORMULA(name)                                                                             \
    EV_INLINE void name(const rule r, REAL *restrict w, REAL *restrict s, const REAL *restrict g, \
                        size_t dim)

FORMULA(sgd)
{
    if (!r.has_momentum) {
        EACH (i, dim) w[i] -= g[i] * r.rate;
        return;
    }
    EACH (i, dim) s[i] = s[i] * r.momentum - g[i] * r.rate;
    if (r.nesterov)
        EACH (i, dim) w[i] += s[i] * r.momentum - g[i] * r.rate;
    else
        EACH (i, dim) w[i] += s[i];
}

FORMULA(adagrad)
{
    EACH (i, dim) {
        s[i] += g[i] * g[i];
        w[i] -= r.rate * g[i] / SQRT(s[i] + r.epsilon);
    }
}

FORMULA(rowwise_adagrad)
{
    /* A fixed number of partial sums, so that every vector width adds in the same order. */
    enum { LANES = 8 };
    REAL lanes[LANES] = {0}, squares = 0;
    size_t at = 0;
    for (; at + LANES <= dim; at += LANES)
        EACH (i, LANES) lanes[i] += g[at + i] * g[at + i];
    for (; at < dim; at++) squares += g[at] * g[at];
    squares += ((lanes[0] + lanes[4]) + (lanes[2] + lanes[6])) +
               ((lanes[1] + lanes[5]) + (lanes[3] + lanes[7]));
    s[0] += squares / (REAL)dim;
    REAL rate = r.rate / SQRT(s[0] + r.epsilon);
    EACH (i, dim) w[i] -= rate * g[i];
}

FORMULA(adadelta)
{
    REAL *deltas = s + dim;
    EACH (i, dim) {
        s[i] = r.rho * s[i] + r.rho_rest * (g[i] * g[i]);
        REAL delta = SQRT(deltas[i] + r.epsilon) * g[i] / SQRT(s[i] + r.epsilon);
        deltas[i] = r.rho * deltas[i] + r.rho_rest * (delta * delta);
        w[i] -= r.rate * delta;
    }
}

EV_INLINE void track_moments(const rule r, REAL *m, REAL *v, const REAL *g, size_t dim)
{
    EACH (i, dim) {
        m[i] += (g[i] - m[i]) * r.beta_1_rest;
        v[i] += (g[i] * g[i] - v[i]) * r.beta_2_rest;
    }
}

FORMULA(adam)
{
    REAL *v = s + dim;
    track_moments(r, s, v, g, dim);
    if (r.amsgrad) {
        EACH (i, dim) v[dim + i] = EV_MAX(v[dim + i], v[i]);
        v += dim;
    }
    EACH (i, dim) w[i] -= s[i] * r.adam_rate / (SQRT(v[i]) + r.epsilon);
}

FORMULA(adamax)
{
    REAL *norm = s + dim;
    EACH (i, dim) {
        s[i] += (g[i] - s[i]) * r.beta_1_rest;
        norm[i] = EV_MAX(r.beta_2 * norm[i], EV_MAX(g[i], -g[i]));
        w[i] -= r.rate * s[i] / (r.bias_1 * (norm[i] + r.epsilon));
    }
}

FORMULA(nadam)
{
    REAL *v = s + dim;
    track_moments(r, s, v, g, dim);
    EACH (i, dim) {
        REAL ahead = r.nadam_momentum * s[i] + r.nadam_gradient * g[i];
        w[i] -= ahead * r.rate / (SQRT(v[i] / r.bias_2) + r.epsilon);
    }
}

FORMULA(rmsprop)
{
    REAL *momentum = s + dim, *mean = r.has_momentum ? s + 2 * dim : s + dim;
    REAL moves[EV_DIM_MAX];
    EACH (i, dim) moves[i] = s[i] = r.rho * s[i] + r.rho_rest * (g[i] * g[i]);
    if (r.centered)
        EACH (i, dim) {
            mean[i] = r.rho * mean[i] + r.rho_rest * g[i];
            /* Rounding can push a variance of 0 below it. */
            moves[i] = EV_MAX(s[i] - mean[i] * mean[i], 0);
        }
    EACH (i, dim) moves[i] = r.rate * g[i] / SQRT(moves[i] + r.epsilon);
    if (r.has_momentum)
        EACH (i, dim) moves[i] = momentum[i] = r.momentum * momentum[i] + moves[i];
    EACH (i, dim) w[i] -= moves[i];
}

FORMULA(ftrl)
{
    if (r.rate == 0) return; /* The formula divides by it. */
    REAL *linear = s + dim, before[EV_DIM_MAX], after[EV_DIM_MAX];
    if (r.power == 0.5)
        EACH (i, dim) {
            before[i] = SQRT(s[i]);
            after[i] = SQRT(s[i] + g[i] * g[i]);
        }
    else
        EACH (i, dim) {
            before[i] = (REAL)pow(s[i], r.power);
            after[i] = (REAL)pow(s[i] + g[i] * g[i], r.power);
        }
    EACH (i, dim) {
        s[i] += g[i] * g[i];
        linear[i] += g[i] + 2 * r.l2_shrinkage * w[i] - (after[i] - before[i]) / r.rate * w[i];
        REAL quadratic = after[i] / r.rate + 2 * r.l2;
        REAL solved = (EV_MIN(EV_MAX(linear[i], -r.l1), r.l1) - linear[i]) / quadratic;
        w[i] = quadratic > 0 ? solved : w[i]; /* It is 0 until the first gradient that is not. */
    }
}
