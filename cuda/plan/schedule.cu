#include <algorithm>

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

// Sorts a run of products and route operations by their depth, so that independent products become
// neighbours. Routers come first, as banks can fetch no weights before the choice is made.
void interleave(std::span<Stage> run) {
  struct Ranked {
    int depth, cost;
    Stage stage;
  };
  std::vector<Ranked> ranked;
  for (size_t i = 0; i < run.size(); i++) {
    bool routes =
        run[i].op->kind == OP_ROUTE || (i + 1 < run.size() && run[i + 1].op->kind == OP_ROUTE);
    int depth = 0;
    for (const Ranked &earlier : ranked) {
      if (conflicts(earlier.stage, run[i])) depth = MAX(depth, earlier.depth + earlier.cost);
    }
    ranked.push_back({depth, !routes, std::move(run[i])});
  }
  std::ranges::stable_sort(ranked, {},
                           [](const Ranked &own) { return std::pair(own.depth, own.cost); });
  for (size_t i = 0; i < run.size(); i++) run[i] = std::move(ranked[i].stage);
}

void order(std::vector<Stage> &stages) {
  auto may_move = [](const Stage &own) {
    op_kind kind = own.op->kind;
    return kind == OP_LINEAR || kind == OP_ROUTE || kind == OP_SIGMOID_GATE || kind == OP_ACTIVATE;
  };
  for (auto first = stages.begin(); first != stages.end();) {
    auto end = std::find_if_not(first, stages.end(), may_move);
    if (end - first > 2) interleave({first, end});
    first = std::find_if(end, stages.end(), may_move);
  }
}

std::vector<Stage> fuse(const Card &card, std::vector<Stage> stages) {
  std::vector<Stage> fused;
  for (size_t i = 0; i < stages.size(); i++) {
    Stage &own = fused.emplace_back(std::move(stages[i]));
    if (own.op->kind != OP_ADD_NORM || i + 2 >= stages.size()) continue;
    const any_op *scores = stages[i + 1].op, *routes = stages[i + 2].op;
    if (scores->kind != OP_LINEAR || routes->kind != OP_ROUTE ||
        routes->route.scores != scores->linear.output ||
        !fuses_router(card, own.op->add_norm, scores->linear)) {
      continue;
    }
    own.scores = scores, own.routes = routes;
    for (size_t end = i + 2; i < end;) {
      const std::vector<memory_access> &more = stages[++i].accesses;
      own.accesses.insert(own.accesses.end(), more.begin(), more.end());
    }
  }
  return fused;
}

class OverlapFinder {
 public:
  OverlapFinder(const Card &card, std::vector<Stage> &stages) : card_(card), stages_(stages) {}

  void run() {
    for (at_ = 0; at_ < int(stages_.size()); at_++) {
      Stage &own = stages_[at_];
      own.overlap.fenced = at_ == 0 || !card_.hopper || !early_reads_are_safe(own);
      if (own.overlap.fenced) ended_ = at_;
      ProductAbilities can = {.always_late = own.op->kind == OP_EMBED};
      if (own.op->kind == OP_LINEAR)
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
    if (!is_routed(*own.op)) return;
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
  order(stages);
  stages = fuse(card, std::move(stages));
  OverlapFinder(card, stages).run();
  return stages;
}
