"""`Recipe`, and the recipes of a whole model."""

import dataclasses
import json
import pickle
import random
from types import SimpleNamespace

import pytest
import torch
from layers import Layer, each_recipe
from support import assert_same_bits

from prime_kernels import RECIPES, FourOverSix, Recipe, linear, model_recipe, moe, rmsnorm_quantize

OPTIONS = {"four_over_six": FourOverSix(256, "mse"), "backward": "mxfp8", "exact": True, "scale_search": True}


def random_recipe(rng):
    return Recipe(
        rng.choice(RECIPES),
        four_over_six=rng.choice([False, True, FourOverSix(256), FourOverSix(error="mse")]),
        arithmetic=rng.choice(["flashinfer", "flashinfer-exact"]),
        scale_search=rng.random() < 0.5,
        backward=rng.choice(["bf16", "dequant_mxfp8"]),
        exact=rng.random() < 0.5,
    )


@pytest.mark.parametrize("seed", range(20))
def test_recipes_survive_json_and_pickle(seed):
    rng = random.Random(seed)
    recipe, layers = random_recipe(rng), {"0": random_recipe(rng), "3-5": random_recipe(rng)}
    copies = {
        recipe,
        Recipe.from_dict(json.loads(json.dumps(recipe.to_dict()))),
        pickle.loads(pickle.dumps(recipe)),
    }
    assert len(copies) == 1
    recipes = model_recipe(recipe=recipe, layers=layers)
    assert model_recipe(json.loads(json.dumps(recipes.to_dict()))) == recipes
    assert [recipes.of_layer(f"layers.{number}.mlp") for number in (0, 2, 5)] == [
        layers["0"],
        recipe,
        layers["3-5"],
    ]


def test_a_recipe_is_frozen_and_equal_settings_are_equal():
    with pytest.raises(dataclasses.FrozenInstanceError):
        Recipe().exact = True
    assert (
        Recipe("nvfp4", four_over_six=FourOverSix()) == Recipe("nvfp4", four_over_six=True) != Recipe("nvfp4")
    )
    assert Recipe.from_dict({"four_over_six": [256, "mse"]}).four_over_six == FourOverSix(256, "mse")


@each_recipe
def test_a_recipe_gives_the_bits_of_its_keywords(device, recipe):
    layer = Layer.random(device)
    want = layer.step(recipe=recipe, **OPTIONS)
    assert_same_bits(layer.step(recipe=Recipe(recipe, **OPTIONS)), want)
    assert_same_bits(layer.step(recipe=Recipe(recipe, backward="bf16"), **OPTIONS), want)
    frozen = layer.frozen(Recipe(recipe, **OPTIONS))
    assert_same_bits(frozen.forward(recipe=Recipe(recipe, **OPTIONS)), want[0])


def test_the_dense_layers_take_one(device):
    layer, recipe = Layer.random(device), Recipe("nvfp4", **OPTIONS)
    got, want = (
        linear(rmsnorm_quantize(layer.x, layer.x[0], **options)[0], layer.gate_up[0], **options)
        for options in ({"recipe": recipe}, OPTIONS)
    )
    assert_same_bits(got, want)


def test_compiled_code_takes_one_or_builds_one(device):
    torch.compiler.reset()
    layer = Layer.random(device)
    passed = torch.compile(moe, fullgraph=True, backend="aot_eager")
    built = torch.compile(
        lambda **arguments: moe(**arguments, recipe=Recipe("nvfp4", **OPTIONS)),
        fullgraph=True,
        backend="aot_eager",
    )
    assert_same_bits(layer.step(built), layer.step(recipe="nvfp4", **OPTIONS))
    for recipe in (Recipe("nvfp4", **OPTIONS), Recipe("nvfp4"), Recipe("mxfp8")):
        assert_same_bits(layer.step(passed, recipe=recipe), layer.step(recipe=recipe))
        assert_same_bits(layer.forward(passed, recipe=recipe), layer.forward(recipe=recipe))


def test_a_wrong_option_is_named_even_after_a_right_one_that_equals_it():
    layer = Layer.random("cpu")
    layer.forward(recipe="nvfp4", four_over_six=True)
    for options, message in (
        ({"four_over_six": 1}, "four_over_six must be a bool"),
        ({"four_over_six": [256, "mse"]}, "four_over_six must be a bool"),
        ({"four_over_5": True}, "takes the options four_over_six, .*, but got four_over_5"),
        ({"name": "mxfp8"}, "but got name"),
    ):
        with pytest.raises(TypeError, match=message):
            layer.forward(recipe="nvfp4", **options)


def test_a_models_layers_inherit_and_a_named_recipe_replaces_only_the_default():
    stored = {
        "recipe": "nvfp4_a16",
        "four_over_six": True,
        "layers": {"0": "bf16", "40-47": {"recipe": "mxfp8"}, "9": {"four_over_six": False}},
    }
    config = SimpleNamespace(text_config=SimpleNamespace(prime_options=stored))
    for named, name in ((None, "nvfp4_a16"), ("nvfp4", "nvfp4")):
        recipes = model_recipe(config, recipe=named)
        got = [recipes.of_layer(f"model.layers.{number}.mlp.experts") for number in (0, 1, 9, 40, 47, 48)]
        assert [recipe.name for recipe in got] == ["bf16", name, name, "mxfp8", "mxfp8", name]
        assert [recipe.four_over_six for recipe in got] == [True, True, False, True, True, True]
    assert model_recipe(config, recipe=Recipe("nvfp4")).default == Recipe("nvfp4")
    assert model_recipe(None, default="nvfp4_a16").default == Recipe("nvfp4_a16")


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ({"0-3": "bf16", "3": "mxfp8"}, "'3' overlaps another"),
        ({"3-1": "bf16"}, "but has '3-1'"),
        ({"-1": "bf16"}, "but has '-1'"),
        ({"mlp": "bf16"}, "but has 'mlp'"),
        ({"1": "fp4"}, "recipe must be one of"),
        ({"0": "bf16"}, r"layers has '0', and the model's MoE layers are \[1, 2\]"),
    ],
)
def test_wrong_layers_are_refused(layers, message):
    with pytest.raises(ValueError, match=message):
        model_recipe({"layers": layers}).check_layers(["model.layers.1.mlp", "model.layers.2.mlp"])
