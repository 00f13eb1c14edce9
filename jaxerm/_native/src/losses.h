// The built-in losses, as profiles φ(u) of u = sign · score - shift. None is negative.
#pragma once

#include "elementary.h"
#include "storage.h"

namespace jaxerm {

// A profile's value and slope are within this relative error, at an input that is within a few ε.
constexpr double kLossError = 32 * kEpsilon;

// A tangent of a profile.
struct Tangent {
  Lanes value, slope, curvature;
  // The slope may change by t for |t| <= room. The tangent of that slope is lower here by at most
  // t²/curvature + |t| · distance.
  Lanes room, distance = kZero;
};

// φ' = clip(shape · u, low, high). It covers the square, Huber's loss and the smooth hinges.
struct ClippedQuadratic {
  Lanes shape = kOne, low = -kInfinite, high = kInfinite;
  Lanes half_inverse = 0.5 / shape;
  Lanes range = high == 0 ? shape : kZero;  // Of the slopes near a margin.

  Tangent operator()(Lanes u, Lanes /*target*/) const {
    const Lanes free = shape * u;
    const Lanes slope = clip(free, low, high);
    const Lanes room = min(slope - low, high - slope);
    // Newton's step takes a row to the end of its piece at most, so that must count as past it.
    return {slope * (u - slope * half_inverse), slope, room > 4 * kEpsilon * range ? shape : kZero,
            room};
  }
};

// The next four have φ''(u + t) >= φ''(u) exp(-|t|), which gives them their room.

// φ = log(1 + exp(-u)).
[[gnu::always_inline]] inline Tangent logistic(Lanes u, Lanes /*target*/) {
  const Lanes small = bounded_exp(-abs(u)).value;
  const Lanes likelier = 1 / (1 + small);
  const Lanes rarer = small * likelier;
  const Lanes curvature = rarer * likelier;
  return {small_log1p(small) + max(kZero, -u), u > 0 ? -rarer : -likelier, curvature,
          curvature / 2};
}

// φ = exp(-u).
inline Tangent exponential(Lanes u, Lanes /*target*/) {
  const Lanes value = exp(-u).value;
  return {value, -value, value, value / 2};
}

// Half the deviance with variance μ^p, where u = log(μ/y) and size = y^(2 - p). With a = 2 - p and
// b = 1 - p, φ = size · ((exp(au) - 1)/a - (exp(bu) - 1)/b). A target of zero has size 0, u = log μ
// and φ = exp(au)/a.
struct Tweedie {
  Lanes a, b;
  bool rises = any(a != 0), falls = any(b != 0);
  Lanes over_a = 1 / a, over_b = 1 / b;

  Tangent operator()(Lanes u, Lanes size) const {
    const Exponential up = rises ? exp(a * u) : Exponential{kOne, kZero};
    const Exponential down = falls ? exp(b * u) : Exponential{kOne, kZero};
    const Lanes value = (a == 0 ? u : up.less_one * over_a) - (b == 0 ? u : down.less_one * over_b);
    const Mask zero = size == 0;
    const Lanes curvature = zero ? a * up.value : size * (a * up.value - b * down.value);
    return {zero ? up.value * over_a : size * value,
            zero ? up.value : size * (up.less_one - down.less_one), curvature, curvature / 2};
  }
};

// Half the deviance of y successes and `failures`, where u is the log-odds less log(y/failures).
// With m trials and p = y/m, φ = m · (log(1 + p (exp(u) - 1)) - pu). If either count is zero, u is
// the log-odds itself, and φ is m times a logistic loss.
inline Tangent binomial(Lanes u, Lanes y, Lanes failures) {
  constexpr double kFar = 700;  // Beyond it φ is a line.
  // Swapping the outcomes makes p <= 1/2, so that no terms cancel by more than the slope allows.
  const Lanes side = y > failures ? -kOne : kOne;
  const Lanes m = y + failures;
  const Lanes p = min(y, failures) / m;
  const Lanes t = side * u;
  const Lanes near = min(t, broadcast(kFar));
  const Exponential odds = bounded_exp(near);
  const Lanes rise = p * odds.less_one;
  const Lanes level = log1p(rise < 0 ? -rise / (1 + rise) : rise);
  const Lanes slope = (1 - p) * (rise / (1 + rise));
  const Lanes value = (rise < 0 ? -level : level) - p * near + slope * (t - near);
  const Tangent end = logistic(-t, kZero);
  const Lanes curvature =
      m * (p == 0 ? end.curvature : p * odds.value / (1 + rise) * ((1 - p) / (1 + rise)));
  return {m * (p == 0 ? end.value : max(value, kZero)), m * side * (p == 0 ? -end.slope : slope),
          curvature, t > kFar ? kZero : curvature / 2};
}

// One class's share of the softmax loss, at the logarithm u of its probability p. The Hessian in
// the scores is diag(p) - ppᵀ, so here the curvature stands for p.
inline Tangent softmax(Lanes u, Mask is_label) {
  const Exponential p = bounded_exp(u);
  return {is_label ? -u : kZero, is_label ? p.less_one : p.value, p.value, p.value};
}

// One term max(low · (u - at), high · (u - at)) of a piecewise-linear profile.
struct Kink {
  Lanes at, low, high;
};

class Loss {
 public:
  Loss() = default;
  Loss(LossKind kind, Lanes parameter) : kind_(kind) {
    using enum LossKind;
    const Lanes two = kZero + 2;
    if (kind == kHuber) quadratic_ = {kOne, -parameter, parameter};
    if (kind == kQuadratic) quadratic_ = {two};
    if (kind == kSquaredHinge) quadratic_ = {two, -kInfinite, kZero};
    if (kind == kModifiedHuber) quadratic_ = {two, -2 * two, kZero};
    if (kind == kSmoothedHinge) quadratic_ = {1 / parameter, -kOne, kZero};
    if (kind == kPoisson || kind == kGamma) parameter = kind == kGamma ? two : kOne;
    if (is_deviance()) parameter_ = parameter;
    if (kind == kHinge) kinks_ = {{kZero, -kOne, kZero}};
    if (kind == kAbsolute) kinks_ = {{kZero, -kOne, kOne}};
    if (kind == kPinball) kinks_ = {{kZero, -parameter, 1 - parameter}};
    if (kind == kEpsilonInsensitive)
      kinks_ = {{-parameter, -kOne, kZero}, {parameter, kZero, kOne}};
  }

  // Empty if the loss is smooth.
  [[nodiscard]] const std::vector<Kink>& kinks() const { return kinks_; }
  // Returns what a deviance's profile takes of y, which for `Tweedie` is y^(2 - p).
  [[nodiscard]] Lanes size_of(Lanes y) const {
    if (counts_failures()) return y;
    if (kind_ == LossKind::kTweedie) {
      y = by_lane(
          [&](Index lane) { return y[lane] > 0 ? std::pow(y[lane], 2 - parameter_[lane]) : 0; });
    }
    return parameter_ == 2 ? kOne : y;
  }
  // Returns the score from which a deviance's u counts: the one that fits y, if there is one.
  [[nodiscard]] Lanes shift_of(Lanes y) const {
    if (kind_ == LossKind::kBinomial) return (y > 0) & (y < 1) ? log(y) - log(1 - y) : kZero;
    return y > 0 ? log(y) : (counts_failures() ? log(parameter_) : kZero);
  }
  // Returns the side to which u lowers a deviance for ever, or 0, given `size_of(y)`.
  [[nodiscard]] Lanes escape_of(Lanes size) const {
    return (kind_ == LossKind::kBinomial ? indicator(size == 1) : kZero) - indicator(size == 0);
  }

  [[nodiscard]] bool is_softmax() const { return kind_ == LossKind::kSoftmax; }
  [[nodiscard]] bool is_quadratic() const {
    return kind_ == LossKind::kSquare || kind_ == LossKind::kQuadratic;
  }
  // Whether it is half the deviance of a generalised linear model, whose profile depends on y.
  [[nodiscard]] bool is_deviance() const {
    return among(LossKind::kPoisson, LossKind::kNegativeBinomial);
  }
  // Whether y holds the labels of two classes, and u counts from the margin `corner`.
  [[nodiscard]] bool is_margin() const {
    return among(LossKind::kQuadratic, LossKind::kExponential) || kind_ == LossKind::kHinge;
  }
  [[nodiscard]] double corner() const { return has_no_minimum() ? 0 : 1; }
  // Whether θ may ignore far targets.
  [[nodiscard]] bool is_robust() const {
    return kind_ == LossKind::kHuber || kind_ >= LossKind::kAbsolute;
  }
  // Whether φ can fall for ever without reaching its infimum, in some rows at least.
  [[nodiscard]] bool has_no_minimum() const {
    return among(LossKind::kLogistic, LossKind::kSoftmax);
  }

  // The ratio of every tangent's room to its curvature, or 0 if there is no such number.
  [[nodiscard]] double room_for_curvature() const {
    return is_quadratic() ? kInfinity : (has_no_minimum() && !is_softmax() ? 0.5 : 0);
  }

  // A bound on φ'' everywhere, or infinity if there is none. In that case the loss is made of
  // exponentials, and φ''(u + t) <= φ''(u) exp(|t|).
  [[nodiscard]] Lanes peak_curvature() const {
    if (!has_no_minimum()) return kinks_.empty() ? quadratic_.shape : kZero;
    return kind_ == LossKind::kLogistic || is_softmax() ? kZero + 0.5 : kInfinite;
  }

  // Turns the softmax's scores, by (class, row), into the logarithms of the probabilities.
  void normalize(Span u, Index rows) const {
    if (!is_softmax()) return;
    std::array<Lanes, kMostBlockRows> levels;
    std::array<Lanes, kMostBlockRows> others;  // The sum of the exponentials, less the largest's 1.
    std::array<Lanes, kMostBlockRows> ties;
    const auto for_entries = [&](auto visit) {
      for (Index first = 0; first < std::ssize(u); first += rows) {
        for (Index r = 0; r < rows; ++r) visit(r, u[first + r]);
      }
    };
    for (Index r = 0; r < rows; ++r) levels[r] = u[r], others[r] = kZero, ties[r] = -kOne;
    for_entries([&](Index r, Lanes score) { levels[r] = max(levels[r], score); });
    for_entries([&](Index r, Lanes& score) {
      score -= levels[r];
      others[r] += score == 0 ? kZero : bounded_exp(score).value;
      ties[r] += indicator(score == 0);
    });
    for (Index r = 0; r < rows; ++r) levels[r] = log1p(others[r] + ties[r]);
    for_entries([&](Index r, Lanes& score) { score -= levels[r]; });
  }

  // Calls use(profile), where profile(u, target) is the tangent for output k. The target is the
  // softmax's label or a deviance's size. With kinks, the slope is only a bound on its size.
  template <class Use>
  void with_profile(Index k, Use use) const {
    if (kind_ <= LossKind::kSmoothedHinge) return use(quadratic_);
    if (kind_ == LossKind::kLogistic) return use([](Lanes u, Lanes y) { return logistic(u, y); });
    if (kind_ == LossKind::kExponential) {
      return use([](Lanes u, Lanes y) { return exponential(u, y); });
    }
    if (counts_failures()) {
      const double share = kind_ == LossKind::kBinomial ? 1 : 0;
      const Lanes most = kind_ == LossKind::kBinomial ? kOne : parameter_;
      return use([=](Lanes u, Lanes y) { return binomial(u, y, most - share * y); });
    }
    if (is_deviance()) return use(Tweedie{2 - parameter_, 1 - parameter_});
    if (is_softmax()) {
      return use([k](Lanes u, Lanes label) { return softmax(u, label == static_cast<double>(k)); });
    }
    const Kink first = kinks_.front();
    const Kink last = kinks_.back();
    use([=](Lanes u, Lanes /*target*/) {
      const Lanes value = max(kZero, max(first.low * (u - first.at), last.high * (u - last.at)));
      return Tangent{value, max(-first.low, last.high), kZero, kZero};
    });
  }

 private:
  [[nodiscard]] bool among(LossKind first, LossKind last) const {
    return first <= kind_ && kind_ <= last;
  }

  [[nodiscard]] bool counts_failures() const {
    return among(LossKind::kBinomial, LossKind::kNegativeBinomial);
  }

  LossKind kind_{};
  ClippedQuadratic quadratic_;
  Lanes parameter_{};  // Tweedie's power, or the negative binomial's size.
  std::vector<Kink> kinks_;
};

}  // namespace jaxerm
