"""A reader of `.ede` files of trees, written from docs/format.md with the standard library alone."""

import copy
import hashlib
import json
import math
import struct

from support.plain_steps import UNARY_OPERATIONS, apply_steps, compute_softmax, round_to

FORMATS = {"BOOL": "?", "U8": "B", "I8": "b", "I16": "h", "I32": "i", "I64": "q", "F32": "f", "F64": "d"}
LINKS = {
    **UNARY_OPERATIONS,
    "identity": lambda x: x,
    "softplus": lambda x: math.log1p(math.exp(x)),
    "step": lambda x: float(x > 0),
}


def reshape(values, shape):
    if len(shape) == 1:
        return list(values)
    size = math.prod(shape[1:])
    return [reshape(values[i * size : (i + 1) * size], shape[1:]) for i in range(shape[0])]


def read_container(content):
    """Return the metadata, with array references resolved, and the arrays."""
    end = 8 + struct.unpack_from("<Q", content)[0]
    header = json.loads(content[8:end])
    text = header.pop("__metadata__")["ede"]
    digest, arrays = hashlib.sha256(text.encode()), {}
    for name, entry in sorted(header.items()):
        data, shape = content[end:][slice(*entry["data_offsets"])], entry["shape"]
        arrays[name] = reshape(struct.unpack(f"<{math.prod(shape)}{FORMATS[entry['dtype']]}", data), shape)
        if name != "checksum":
            digest.update(f"\n{name} {entry['dtype']} {','.join(map(str, shape))}\n".encode() + data)
    assert digest.digest() == bytes(arrays["checksum"])

    def decode_object(entry):
        return float(entry["float"]) if "float" in entry else arrays.get(entry.get("array"), entry)

    metadata = json.loads(text, object_hook=decode_object)
    assert metadata["version"] <= 2
    return metadata, arrays


def select_group(arrays, prefix):
    return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}


def compute_cut(head, margins):
    is_difference = len(margins) == 2 and (head.get("link") == "softmax" or head.get("cutoff") is None)
    return round_to(head.get("precision"), margins[1] - margins[0]) if is_difference else margins[-1]


def compute_decision_scores(head, margins):
    if len(head.get("classes") or ()) != 2:
        return margins
    return [compute_cut(head, margins) - max(-1e30, min(head.get("cutoff") or 0.0, 1e30))]


class TreeEnsemble:
    """A `row` holds numbers, levels and `None`: as a list by column index, or as a dict by column name."""

    def __init__(self, record, arrays):
        assert record["stages"] == "trees"
        self.schema, self.head, self.arrays = record["schema"], record["head"], arrays
        self.stage_count = len(arrays["first_output"])

    def compute_features(self, row):
        schema, values = self.schema, []
        for index, column in enumerate(schema["columns"]):
            value = row[column["name"] if isinstance(row, dict) else index]
            if value is not None and (levels := column.get("levels")) is not None:
                other_code = len(levels) if column.get("unseen") == "other" else None
                value = levels.index(value) if value in levels else other_code
            values.append(math.nan if value is None else float(value))
        values = [values[i] for i in schema.get("sources") or range(len(values))]
        values = apply_steps(schema.get("steps", []), values, schema.get("selected"))
        values = [round_to(schema.get("precision"), x) for x in values]
        for rule in schema.get("missing", []):
            for i in rule["features"]:
                if rule["low"] <= values[i] <= rule["high"]:
                    values[i] = math.nan
        return values

    def goes_left(self, split, x):
        arrays = self.arrays
        if math.isnan(x):
            return arrays["missing_left"][split]
        if (code_set := arrays["code_set"][split]) < 0:
            return x <= arrays["threshold"][split]
        codes = arrays["set_codes"][slice(*arrays["set_starts"][code_set : code_set + 2])]
        return arrays["lowest_code"][0] <= x < math.inf and int(x) in codes

    def compute_leaf_values(self, leaf, features):
        arrays = self.arrays
        if "linear_constants" in arrays:
            value = arrays["linear_constants"][leaf]
            for term in range(*arrays["linear_term_starts"][leaf : leaf + 2]):
                value += arrays["linear_coefficients"][term] * features[arrays["linear_features"][term]]
            if not math.isnan(value):
                return [value]
        return arrays["leaf_values"][leaf]

    def get_children(self, start, node):
        if "children" in self.arrays:
            return self.arrays["children"][start + node]
        flags = [flag for pair in self.arrays["child_is_leaf"][start : start + node + 1] for flag in pair]
        return [-sum(flags[:n]) if flags[n - 1] else n - sum(flags[:n]) for n in (len(flags) - 1, len(flags))]

    def compute_tree_scores(self, tree, features):
        """What a tree adds to each output."""
        arrays = self.arrays
        start, stop = arrays["split_starts"][tree : tree + 2]
        node = 0 if stop > start else -1
        while node >= 0:
            left, right = self.get_children(start, node)
            node = left if self.goes_left(start + node, features[arrays["feature"][start + node]]) else right
        scores = [0.0] * arrays["first_output"][tree] + self.compute_leaf_values(
            start + tree - 1 - node, features
        )
        return scores + [0.0] * (len(self.head["base"]) - len(scores))

    def compute_margins(self, row, trees=None):
        head, features, precision = self.head, self.compute_features(row), self.head.get("precision")
        totals = [round_to(precision, x) for x in head["base"]]
        for tree in range(self.stage_count) if trees is None else trees:
            pairs = zip(totals, self.compute_tree_scores(tree, features), strict=True)
            totals = [round_to(precision, x + round_to(precision, score)) for x, score in pairs]
        quotients = [round_to(precision, x / head.get("divisor", 1)) for x in totals]
        pairs = zip(quotients, head.get("offset") or [0.0] * len(totals), strict=True)
        return [round_to(precision, x + round_to(precision, offset)) for x, offset in pairs]

    def compute_running_scores(self, row, stages):
        return compute_decision_scores(self.head, self.compute_margins(row, stages))


class CompositeModel:
    def __init__(self, record, arrays):
        self.record, self.head = record, record["head"]
        self.members = [
            TreeEnsemble(member, select_group(arrays, f"members.{index}."))
            for index, member in enumerate(record["members"])
        ]
        self.plan_members = self.members
        if any(
            len(m.arrays["leaf_values"][0]) > 1 and len(m.head.get("classes") or ()) != 2
            for m in self.members
        ):
            self.plan_members = copy.deepcopy(self.members)
            for member in self.plan_members:
                member.arrays.pop("linear_constants", None)

    def compute_margins(self, row):
        values = [margin for member in self.members for margin in member.compute_margins(row)]
        return apply_steps(self.record["steps"], values, self.record["margin_slots"])

    def compute_running_scores(self, row, stages):
        scores, start = compute_decision_scores(self.head, self.head["base"]), 0
        for member, record in zip(self.plan_members, self.record["members"], strict=True):
            own_stages = [stage - start for stage in stages if 0 <= stage - start < member.stage_count]
            pairs = zip(*(member.compute_running_scores(row, some) for some in (own_stages, [])), strict=True)
            for index, (running, initial) in enumerate(
                pairs, record.get("first_output", 0) * (len(scores) > 1)
            ):
                scores = [
                    *scores[:index],
                    scores[index] + record.get("weight", 1) * (running - initial),
                    *scores[index + 1 :],
                ]
            start += member.stage_count
        return scores


class PlainPredictor:
    def __init__(self, content):
        metadata, arrays = read_container(content)
        if metadata["stages"] == "composite":
            self.model = CompositeModel(metadata, arrays)
        else:
            self.model = TreeEnsemble(metadata, select_group(arrays, "stages."))
        self.head, self.update_kind = metadata["head"], metadata["update"]
        self.plan, self.update = select_group(arrays, "plan."), select_group(arrays, "update.")

    def compute_outputs(self, row):
        head, link = self.head, self.head.get("link", "identity")
        scaled = [x * head.get("link_scale", 1) for x in self.model.compute_margins(row)]
        linked = compute_softmax(scaled) if link == "softmax" else map(LINKS[link], scaled)
        values = [round_to(head.get("precision"), x) for x in linked]
        return apply_steps(head.get("steps", []), values, head.get("output_slots") or range(len(values)))

    def predict_exact(self, row):
        head, margins = self.head, self.model.compute_margins(row)
        classes, cutoff = head.get("classes"), head.get("cutoff")
        if head.get("is_multilabel"):
            return [int(margin > cutoff) for margin in margins]
        if classes is None:
            return self.compute_outputs(row)[0]
        if cutoff is not None:
            return classes[compute_cut(head, margins) > cutoff]
        values = self.compute_outputs(row) if head.get("argmax_of") == "output" else margins
        maxima = [index for index, value in enumerate(values) if value == max(values)]
        return classes[maxima[-1 if head.get("prefers_last_class") else 0]]

    def update_evidence(self, k, d, evidence, running, block):
        update = self.update
        if self.update_kind == "weighted":
            return (
                update["carry"][k][d] * evidence
                + update["gain"][k][d] * running
                + block
                + update["bias"][k][d]
            )
        if self.update_kind == "table":
            table = update["tables"][k][d]
            cell = max(0, min((block - update["low"][k][d]) * update["scale"][k][d], len(table) - 1))
            return evidence + table[math.floor(cell)]
        return running

    def predict_early(self, row):
        """Return the label and the number of stages evaluated."""
        classes, running, stage_count = self.head["classes"], self.model.compute_running_scores(row, []), 0
        evidence = [0.0] * len(running)
        for k, (checkpoint, bounds) in enumerate(
            zip(self.plan["checkpoints"], self.plan["bounds"], strict=True)
        ):
            block = [0.0] * len(running)
            while stage_count < checkpoint:
                weight = self.update["weights"][stage_count] if self.update_kind == "weighted" else 1
                stage_count += 1
                previous, running = (
                    running,
                    self.model.compute_running_scores(row, self.plan["order"][:stage_count]),
                )
                block = [
                    b + weight * (new - old) for b, new, old in zip(block, running, previous, strict=True)
                ]
            evidence = [self.update_evidence(k, d, e, running[d], block[d]) for d, e in enumerate(evidence)]
            if len(classes) == 2:
                leads = {0: -evidence[0], 1: evidence[0]}
            else:
                leads = {evidence.index(max(evidence)): max(evidence) - sorted(evidence)[-2]}
            for index, lead in leads.items():
                if lead > bounds[index]:
                    return classes[index], stage_count
        return self.predict_exact(row), stage_count
