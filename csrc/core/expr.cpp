#include "core/expr.h"

#include <algorithm>
#include <array>

#include "core/error.h"
#include "core/json.h"

namespace fuseline {
namespace {

constexpr size_t kMaxDepth = 64;

int64_t floor_divide(int64_t a, int64_t b) {
  if (b == 0) fail("a size expression divides by zero");
  if (b == -1) return checked_multiply(a, -1);
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

int64_t floor_modulo(int64_t a, int64_t b) {
  if (b == 0) fail("a size expression divides by zero");
  const int64_t rest = b == -1 ? 0 : a % b;
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

}  // namespace

int64_t checked_add(int64_t a, int64_t b) {
  int64_t sum = 0;
  if (__builtin_add_overflow(a, b, &sum)) fail("a size overflows: ", a, " + ", b);
  return sum;
}

int64_t checked_multiply(int64_t a, int64_t b) {
  int64_t product = 0;
  if (__builtin_mul_overflow(a, b, &product)) fail("a size overflows: ", a, " * ", b);
  return product;
}

Expr::Expr(const Json& json, std::span<const std::string> symbol_names) {
  if (json.is_integer()) {
    value_ = json.integer();
    return;
  }
  // In the order of Op, from Add.
  constexpr std::array<std::string_view, 6> kOperators = {"+", "*", "/", "%", "min", "max"};
  size_t depth = 0;
  for (const Json& item : json.items()) {
    if (item.is_integer()) {
      terms_.push_back({Op::Constant, item.integer()});
      ++depth;
    } else if (auto op = std::ranges::find(kOperators, item.string()); op != kOperators.end()) {
      if (depth < 2) fail("'", *op, "' lacks an operand in a size expression");
      terms_.push_back({static_cast<Op>(static_cast<int>(Op::Add) + (op - kOperators.begin())), 0});
      --depth;
    } else {
      const auto symbol = std::ranges::find(symbol_names, item.string());
      if (symbol == symbol_names.end()) fail("unknown symbol '", item.string(), "'");
      terms_.push_back({Op::Symbol, symbol - symbol_names.begin()});
      ++depth;
    }
    if (depth > kMaxDepth) fail("a size expression is nested too deeply");
  }
  if (depth != 1) fail("a size expression leaves ", depth, " values");
  if (std::ranges::find(terms_, Op::Symbol, &Term::op) == terms_.end()) {
    value_ = evaluate({});
    terms_.clear();
  }
}

int64_t Expr::apply(Op op, int64_t a, int64_t b) {
  switch (op) {
    case Op::Add:
      return checked_add(a, b);
    case Op::Multiply:
      return checked_multiply(a, b);
    case Op::Divide:
      return floor_divide(a, b);
    case Op::Modulo:
      return floor_modulo(a, b);
    case Op::Min:
      return std::min(a, b);
    default:
      return std::max(a, b);
  }
}

int64_t Expr::evaluate(Symbols symbols) const {
  std::array<int64_t, kMaxDepth> stack;
  size_t depth = 0;
  for (const auto [op, operand] : terms_) {
    if (op == Op::Constant || op == Op::Symbol) {
      stack[depth++] = op == Op::Symbol ? symbols[operand] : operand;
    } else {
      --depth;
      stack[depth - 1] = apply(op, stack[depth - 1], stack[depth]);
    }
  }
  return stack[0];
}

std::pair<int64_t, int64_t> Expr::bounds(Symbols low, Symbols high) const {
  if (is_constant()) return {value_, value_};
  using Range = std::pair<int64_t, int64_t>;
  const auto combine = [](Op op, Range a, Range b) -> Range {
    if (op == Op::Modulo) return {std::min<int64_t>(b.first, 0), std::max<int64_t>(b.second, 0)};
    if (op == Op::Divide && b.first <= 0 && b.second >= 0) {
      const int64_t most = std::max(checked_multiply(a.first, -1), a.second);
      return {-most, most};
    }
    // The rest are monotonic in each operand, so their extremes are at the corners.
    return std::minmax({apply(op, a.first, b.first), apply(op, a.first, b.second),
                        apply(op, a.second, b.first), apply(op, a.second, b.second)});
  };
  std::vector<Range> stack;
  for (const auto [op, operand] : terms_) {
    if (op == Op::Constant) {
      stack.emplace_back(operand, operand);
    } else if (op == Op::Symbol) {
      stack.emplace_back(low[operand], high[operand]);
    } else {
      const Range right = stack.back();
      stack.pop_back();
      stack.back() = combine(op, stack.back(), right);
    }
  }
  return stack.back();
}

bool Expr::reaches_beyond(size_t count) const {
  return std::ranges::any_of(terms_, [&](const Term& term) {
    return term.op == Op::Symbol && static_cast<size_t>(term.operand) >= count;
  });
}

void evaluate(std::span<const Expr> exprs, Symbols symbols, std::span<int64_t> values) {
  std::ranges::transform(exprs, values.begin(), [&](const Expr& expr) { return expr(symbols); });
}

std::vector<int64_t> evaluate(std::span<const Expr> exprs, Symbols symbols) {
  std::vector<int64_t> values;
  values.reserve(exprs.size());
  for (const Expr& expr : exprs) values.push_back(expr(symbols));
  return values;
}

}  // namespace fuseline
