#include "onnx/extents/rules/rules.hpp"

namespace anybatch::onnx {
namespace {

/// Brings data and the indices of GatherElements or ScatterElements to one layout, but for `axis`.
void conform_others(Extents& extents, Counted& data, Counted& indices, int axis) {
  require(data.rank() == indices.rank(), "the indices must have as many axes as the data");
  for (int other = 0; other < data.rank(); ++other) {
    if (other == axis || (data.extents[other] == nullptr && indices.extents[other] == nullptr)) continue;
    indices = extents.conformed(indices, other, data.axis(other));
  }
}

/// The tuples of GatherND or ScatterND as positions along the data's first axes, once those are flattened.
struct Tuples {
  Tuples(Extents& extents, const Counted& data, const Counted& tuples) {
    const int last = tuples.rank() - 1;
    require(last >= 0 && tuples.value.dim(last) > 0, "the indices are empty");
    if (tuples.extents[last] != nullptr) throw NeedsValue();
    layout = tuples.layout(0, last);
    depth = static_cast<int>(std::min<int64_t>(tuples.value.dim(last), max_rank + 1));
    for (int axis = 0; axis < depth; ++axis) {
      const Value at = extents.positions_of({pick(tuples.value, last, axis), layout}, data.axis(axis));
      rows = rows ? rows * data.value.dim(axis) + at : at;
    }
    table = reshape(data.value,
                    anybatch::joined({{size_between(data.value, 0, depth)}, sizes(data.value, depth, data.rank())}));
  }

  Layout layout;
  int depth;
  Value rows;
  Value table;
};

/// A scatter along `axis` whose dead updates go to a spare row.
Value scattered(const Site& site, const Value& data, const Value& positions, const Layout& layout, const Value& updates,
                int axis, bool takes_tuples) {
  const Size size = data.dim(axis);
  const Value live = live_in(layout);
  Value at = positions;
  if (live) at = broadcast_to(where(live, unbroadcast(at), size_as(DType::i64, size)), at.shape());
  const Value padded = resized(data, axis, size + (live ? 1 : 0));
  return slice(site.lowered({padded, takes_tuples ? unsqueeze(at, at.rank()) : at, updates}).front().tensor, axis, 0,
               size);
}

/// Whether a scatter puts each update where it already lies, as `y[mask] = f(x[mask])` does.
bool stays_in_place(const Site& site, const Value& data, const Value& positions, const Value& updates, int axis) {
  return site.node.text("reduction", "none") == "none" && identical(updates.shape(), data.shape()) &&
         site.extents.positions().are_in_place(positions, axis);
}

/// The live updates, and elsewhere the data.
Value overlaid(const Site& site, const Value& data, const Counted& updates, int axis) {
  ValueMap<Pooled>& pooled = site.carrier.pooled();
  const auto level = pooled.find(updates.value);
  if (level == pooled.end() || level->second.is_pooled || axis != 0 || updates.extents[0] == nullptr)
    return masked(updates, {axis}, data);
  Pooled all{level->second.pooling, updates.extents[0]->live, data};
  if (const auto earlier = pooled.find(data); earlier != pooled.end() && earlier->second.is_pooled) {
    if (const auto merged = earlier->second.pooling.with(all.pooling, all.is_pooled))
      all = {*merged, all.is_pooled | earlier->second.is_pooled, earlier->second.rest};
  }
  // What is gathered is stored, so the regions are pooled channels-last even if their reader wants them otherwise.
  const Value rows = where(all.is_pooled, site.extents.positions().all(data.dim(0)), scalar(DType::i64, 0));
  const Value averages = cast(channels_first(gather(all.pooling.averages(), rows, 0)), data.dtype());
  const Value result = where(along(all.is_pooled, 0, 4), averages, all.rest);
  pooled[result] = all;
  return result;
}

}  // namespace

Operands carry_gather(const Site& site) {
  const Counted x = site.input(0);
  const Counted indices = site.input(1);
  const int axis = site.node.axis(x.rank(), 0);
  const Layout layout = joined(joined(x.layout(0, axis), indices.layout()), x.layout(axis + 1, x.rank()));
  if (x.extents[axis] == nullptr && !indices.has_extents())
    return site.result(site.lowered({x.value}).front().tensor, layout);
  const Value at = site.extents.positions_of(indices, x.axis(axis));
  return site.result(site.extents.positions().take(x.value, at, axis), layout);
}

Operands carry_gather_elements(const Site& site) {
  Counted x = site.input(0);
  Counted indices = site.input(1);
  const int axis = site.node.axis(x.rank(), 0);
  conform_others(site.extents, x, indices, axis);
  return site.result(site.lowered({x.value, site.extents.positions_of(indices, x.axis(axis))}).front().tensor,
                     indices.layout());
}

Operands carry_gather_nd(const Site& site) {
  if (site.node.integer("batch_dims", 0) != 0) throw NeedsValue();
  const Counted x = site.input(0);
  const Tuples tuples(site.extents, x, site.input(1));
  return site.result(site.extents.positions().take(tuples.table, tuples.rows, 0),
                     joined(tuples.layout, x.layout(tuples.depth, x.rank())));
}

Operands carry_one_hot(const Site& site) {
  const Counted indices = site.input(0);
  const Value hot = site.lowered({indices.value}).front().tensor;
  const int axis = site.node.axis(hot.rank(), -1);
  Layout layout = indices.layout();
  layout.insert(layout.begin() + axis, {hot.dim(axis)});
  return site.result(hot, layout);
}

Operands carry_scatter_elements(const Site& site) {
  Counted x = site.input(0);
  Counted indices = site.input(1);
  Counted updates = site.input(2);
  const int axis = site.node.axis(x.rank(), 0);
  conform_others(site.extents, x, indices, axis);
  require(updates.rank() == indices.rank(), "the updates must have the shape of the indices");
  for (int i = 0; i < updates.rank(); ++i) updates = site.extents.conformed(updates, i, indices.axis(i));
  const Value at = site.extents.positions_of(indices, x.axis(axis));
  if (stays_in_place(site, x.value, at, updates.value, axis))
    return site.result(overlaid(site, x.value, updates, axis), x.layout());
  return site.result(scattered(site, x.value, at, indices.layout(), updates.value, axis, false), x.layout());
}

Operands carry_scatter_nd(const Site& site) {
  const Counted x = site.input(0);
  const Tuples tuples(site.extents, x, site.input(1));
  const Layout layout = joined(tuples.layout, x.layout(tuples.depth, x.rank()));
  Counted updates = site.input(2);
  require(updates.rank() == std::ssize(layout), "the updates do not fit the indices");
  for (int i = 0; i < updates.rank(); ++i) updates = site.extents.conformed(updates, i, layout[i]);
  const Value table = tuples.rows.rank() == 1 && stays_in_place(site, tuples.table, tuples.rows, updates.value, 0)
                          ? overlaid(site, tuples.table, updates, 0)
                          : scattered(site, tuples.table, tuples.rows, tuples.layout, updates.value, 0, true);
  return site.result(reshape(table, x.value.shape()), x.layout());
}

}  // namespace anybatch::onnx
