#include <algorithm>
#include <utility>

#include "cuda/linear/product_plan.cuh"
#include "cuda/plan/schedule.cuh"

namespace {

// Stands for the lists by which banks find their tokens, which all route operations share.
constexpr uintptr_t kRouteLists = 1;

bool is_routed(const any_op &op) {
  return op.kind == OP_LINEAR && op.linear.routes.routing;
}

Stage stage_of(const any_op &op) {
  access_list list = op_accesses(&op, CUDA_OPERAND_BYTES);
  Stage stage = {.op = &op, .accesses = {list.items, list.items + list.count}};
  if (op.kind == OP_ROUTE) stage.accesses.push_back({kRouteLists, 1, ACCESS_WRITE});
  if (is_routed(op)) stage.accesses.push_back({kRouteLists, 1, ACCESS_READ});
  return stage;
}

bool conflicts(const Stage &earlier, memory_access later) {
  return std::ranges::any_of(earlier.accesses,
                             [&](memory_access own) { return accesses_conflict(own, later); });
}

bool conflicts(const Stage &earlier, const Stage &later) {
  return std::ranges::any_of(later.accesses,
                             [&](memory_access own) { return conflicts(earlier, own); });
}

bool is_elementwise(const any_op &op) {
  return op.kind == OP_SIGMOID_GATE || op.kind == OP_ACTIVATE;
}

// Sorts a run of products and route operations by their depth, so that independent products become
// neighbours. Routers come first, as banks can fetch no weights before the choice is made, and
// banks last. An elementwise operation directly follows its product, and so runs beside the next.
void interleave(std::span<Stage> run) {
  enum Turn { kRoutes, kPlain, kBank };
  struct Ranked {
    std::pair<int, Turn> place;  // its depth, and its turn there
    Stage stage;
  };
  std::vector<Ranked> ranked;
  for (size_t i = 0; i < run.size(); i++) {
    const any_op &op = *run[i].op;
    bool routes = op.kind == OP_ROUTE || (i + 1 < run.size() && run[i + 1].op->kind == OP_ROUTE);
    Turn turn = routes ? kRoutes : is_routed(op) || op.kind == OP_COMBINE_EXPERTS ? kBank : kPlain;
    std::pair place(0, turn);
    for (const Ranked &earlier : ranked) {
      if (!conflicts(earlier.stage, run[i])) continue;
      auto [depth, its_turn] = earlier.place;
      place = std::max(place, is_elementwise(op) ? earlier.place
                                                 : std::pair(depth + (its_turn != kRoutes), turn));
    }
    ranked.push_back({place, std::move(run[i])});
  }
  std::ranges::stable_sort(ranked, {}, &Ranked::place);
  for (size_t i = 0; i < run.size(); i++) run[i] = std::move(ranked[i].stage);
}

void order(std::vector<Stage> &stages) {
  auto may_move = [](const Stage &own) {
    op_kind kind = own.op->kind;
    return kind == OP_LINEAR || kind == OP_ROUTE || is_elementwise(*own.op) ||
           kind == OP_COMBINE_EXPERTS;
  };
  for (auto first = stages.begin(); first != stages.end();) {
    auto end = std::find_if_not(first, stages.end(), may_move);
    if (end - first > 2) interleave({first, end});
    first = std::find_if(end, stages.end(), may_move);
  }
}

// Moves the stages from `first` up to `end` into `own`, and leaves them without an operation.
void absorb(Stage &own, Stage *first, const Stage *end) {
  for (Stage *other = first; other < end; other++) {
    own.fused.push_back(std::exchange(other->op, nullptr));
    own.accesses.insert(own.accesses.end(), other->accesses.begin(), other->accesses.end());
    own.sorts_routes &= other->sorts_routes;
    other->accesses.clear();
  }
}

bool is_kind(const Stage &own, op_kind kind) {
  return own.op && own.op->kind == kind;
}

// Adds to an expert block the MLP that starts at `first`, if that can move to the block.
bool fuse_shared_expert(const Card &card, Stage &own, Stage *first, const Stage *end) {
  if (end - first < 2 || first == &own || !is_kind(*first, OP_LINEAR)) return false;
  bool gated = is_kind(first[1], OP_SIGMOID_GATE);
  Stage *down = first + 1 + gated;
  if (down == end || down == &own || !is_kind(*down, OP_LINEAR)) return false;
  ExpertBlock block = own.experts;
  block.shared[0] = &first->op->linear, block.shared[1] = &down->op->linear;
  block.gate = gated ? &first[1].op->sigmoid_gate : nullptr;
  if (!fuses_shared_expert(card, block)) return false;
  for (const Stage &passed :
       first < &own ? std::span(down + 1, &own + 1) : std::span(&own, first)) {
    for (const Stage &moved : std::span(first, down + 1)) {
      if (conflicts(passed, moved)) return false;
    }
  }
  own.experts = block;
  absorb(own, first, down + 1);
  return true;
}

// A route operation zeroes the fused kernel's counters, and they serve once. So only banks that
// directly follow their route are fused.
void fuse_experts(const Card &card, std::span<Stage> stages) {
  constexpr int kReach = 5;  // within which a layer records its shared expert
  for (int i = 1, count = stages.size(); i + 1 < count; i++) {
    Stage &own = stages[i], &down = stages[i + 1];
    if (!is_kind(stages[i - 1], OP_ROUTE) || !is_kind(own, OP_LINEAR) ||
        !is_kind(down, OP_LINEAR) || !fuses_experts(card, own.op->linear, down.op->linear)) {
      continue;
    }
    auto later = std::find_if(&down + 1, stages.data() + count, [](const Stage &other) {
      return is_kind(other, OP_ROUTE) || is_routed(*other.op);
    });
    stages[i - 1].sorts_routes = later < stages.data() + count && is_routed(*later->op);
    own.experts = {{&own.op->linear, &down.op->linear}};
    absorb(own, &down, &down + 1);
    for (int first = MAX(0, i - kReach); first < MIN(count, i + kReach); first++) {
      if (fuse_shared_expert(card, own, &stages[first], stages.data() + count)) break;
    }
  }
}

void fuse_routers(const Card &card, std::span<Stage> stages) {
  for (Stage *own = stages.data(); own + 2 < stages.data() + stages.size(); own++) {
    if (is_kind(*own, OP_ADD_NORM) && is_kind(own[1], OP_LINEAR) && is_kind(own[2], OP_ROUTE) &&
        own[2].op->route.scores == own[1].op->linear.output &&
        fuses_router(card, own->op->add_norm, own[1].op->linear)) {
      absorb(*own, own + 1, own + 3);
    }
  }
}

// Pairs a product with the next one if they are independent. An elementwise operation may lie
// between them.
void pair_products(const Card &card, std::span<Stage> stages) {
  auto is_lone_product = [](const Stage &own) {
    return is_kind(own, OP_LINEAR) && own.fused.empty();
  };
  for (Stage *own = stages.data(), *end = own + stages.size(); own + 1 < end; own++) {
    if (!is_lone_product(*own)) continue;
    Stage *other = own + 1 + is_elementwise(*own[1].op);
    if (other == end || !is_lone_product(*other) || conflicts(*own, *other) ||
        (other > own + 1 && conflicts(own[1], *other)) ||
        !pairs_products(card, own->op->linear, other->op->linear)) {
      continue;
    }
    absorb(*own, other, other + 1);
  }
}

class OverlapFinder {
 public:
  OverlapFinder(const Card &card, std::vector<Stage> &stages) : card_(card), stages_(stages) {}

  void run() {
    for (at_ = 0; at_ < int(stages_.size()); at_++) {
      Stage &own = stages_[at_];
      own.overlap.fenced = at_ == 0 || !card_.hopper || !early_reads_are_safe(own);
      if (own.overlap.fenced) ended_ = at_;
      ProductAbilities can = {.always_late = own.op->kind == OP_EMBED || own.experts.banks[0]};
      if (own.op->kind == OP_LINEAR && !own.experts.banks[0])
        overlap_product(own, can = product_abilities(card_, own.op->linear));
      own.overlap.triggers_late |= can.always_late;
      if (own.overlap.triggers_late) ended_ = at_;
      can_trigger_late_.push_back(can.trigger_late && own.overlap.waits);
    }
  }

 private:
  // The latest stage that may still run and that conflicts with this, or -1.
  template <class Later>
  int latest_conflict(const Later &later) const {
    for (int i = at_ - 1; i >= ended_; i--) {
      if (conflicts(stages_[i], later)) return i;
    }
    return -1;
  }

  // Whether a stage is known to have ended by now, if need be by making one after it trigger late.
  bool make_ended(int stage) {
    for (int i = stage + 1; stage >= ended_ && i < at_; i++) {
      if (!can_trigger_late_[i]) continue;
      stages_[i].overlap.triggers_late = true;
      ended_ = i;
    }
    return stage < ended_;
  }

  bool early_reads_are_safe(const Stage &own) {
    return std::ranges::all_of(own.accesses, [&](memory_access read) {
      return read.mode != ACCESS_READ_EARLY || make_ended(latest_conflict(read));
    });
  }

  // A bank that must wait for its routes has nothing to do before that, and so triggers late.
  void overlap_product(Stage &own, ProductAbilities can) {
    Overlap &overlap = own.overlap;
    overlap.waits = !can.skip_wait || overlap.fenced || !make_ended(latest_conflict(own));
    if (!is_routed(*own.op) && (own.fused.empty() || !is_routed(*own.fused[0]))) return;
    overlap.routes_ready = latest_conflict(memory_access{kRouteLists, 1, ACCESS_READ}) < 0;
    overlap.triggers_late = !overlap.routes_ready;
  }

  const Card &card_;
  std::vector<Stage> &stages_;
  std::vector<bool> can_trigger_late_;
  int at_ = 0;
  int ended_ = 0;  // All stages before this one have ended by the time that `at_` starts.
};

}  // namespace

std::vector<Stage> schedule_ops(const Card &card, std::span<const any_op> ops) {
  std::vector<Stage> stages;
  stages.reserve(ops.size());
  for (const any_op &op : ops) stages.push_back(stage_of(op));
  auto drop_absorbed = [&] { std::erase_if(stages, [](const Stage &own) { return !own.op; }); };
  fuse_experts(card, stages);
  drop_absorbed();
  order(stages);
  fuse_routers(card, stages);
  drop_absorbed();
  pair_products(card, stages);
  drop_absorbed();
  OverlapFinder(card, stages).run();
  return stages;
}
