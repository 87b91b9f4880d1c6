#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace fuseline {

class Json;

// The values of a method's symbols, in the method's order.
using Symbols = std::span<const int64_t>;

// Arithmetic that throws where it would overflow.
int64_t checked_add(int64_t a, int64_t b);
int64_t checked_multiply(int64_t a, int64_t b);

// An integer expression over a method's symbols, kept in postfix order.
class Expr {
 public:
  explicit Expr(int64_t value = 0) : value_(value) {}
  Expr(const Json& json, std::span<const std::string> symbol_names);

  bool is_constant() const { return terms_.empty(); }
  // Whether it has a symbol beyond the first `count`.
  bool reaches_beyond(size_t count) const;

  // Throws on overflow and on division by zero.
  int64_t operator()(Symbols symbols) const { return is_constant() ? value_ : evaluate(symbols); }

  // No value is outside these while each symbol is between its `low` and its `high`.
  std::pair<int64_t, int64_t> bounds(Symbols low, Symbols high) const;

 private:
  enum class Op : uint8_t { Constant, Symbol, Add, Multiply, Divide, Modulo, Min, Max };
  struct Term {
    Op op;
    int64_t operand;
  };

  static int64_t apply(Op op, int64_t a, int64_t b);
  int64_t evaluate(Symbols symbols) const;

  int64_t value_ = 0;
  std::vector<Term> terms_;
};

std::vector<int64_t> evaluate(std::span<const Expr> exprs, Symbols symbols);
void evaluate(std::span<const Expr> exprs, Symbols symbols, std::span<int64_t> values);

}  // namespace fuseline
