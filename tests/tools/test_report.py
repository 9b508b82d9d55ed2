"""The page of `tilecast profile --html`, in Chromium."""

import json
import os
import shutil
from pathlib import Path

import onnx
import pytest
import torch
from playwright.sync_api import expect, sync_playwright
from support import onnx_model, randn
from support.command_line import command
from support.paths import TESTS

import tilecast

NAME = "</pre></script><img src=x onerror=\"document.title='run'\"> &amp; <!-- é"
MODEL = """(float[n, 64] x, bool skip) => (float[n, 64] y) {
    a = MatMul(x, w)  b = MatMul(a, w)  c = Softmax(b)
    y = If(skip) <then_branch = t () => (float[n, 64] p) { p = Neg(c) },
        else_branch = e () => (float[n, 64] q) { q = Exp(c) }> }"""


@pytest.fixture(scope="module")
def browser():
    chromium = os.environ.get("TILECAST_CHROMIUM") or shutil.which("chromium")
    assert chromium, "install Chromium, or set TILECAST_CHROMIUM"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def profiled(browser, tmp_path, monkeypatch):
    """Opens the page of a command line. It must raise no error, and ask for no other file."""
    monkeypatch.chdir(tmp_path)
    model = onnx_model(MODEL, w=randn(64, 64).numpy())
    model.graph.node[1].name = model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = NAME
    onnx.save(model, "model.onnx")
    page = browser.new_page()
    troubles = []
    address = (tmp_path / "page.html").as_uri()
    page.on("pageerror", lambda error: troubles.append(error))
    page.on("console", lambda message: troubles.append(message.text))
    page.on("request", lambda request: request.url == address or troubles.append(request.url))

    def opened(line):
        assert command(f"profile {line} --html page.html")[0] == 0
        page.goto(address)
        return page

    yield opened
    page.close()
    assert troubles == []


def column(page, number):
    return page.locator(f"tbody td:nth-child({number})").all_inner_texts()


def test_the_charts_and_the_table_lead_to_each_dispatch(profiled):
    page = profiled("model.onnx --dump dump")
    dispatches = json.loads(command("inspect model.onnx --json")[1])["dispatches"]
    names = [dispatch["name"] for dispatch in dispatches]
    shown = page.locator("section:visible")
    assert column(page, 1) == names
    assert shown.count() == 0

    for dispatch in dispatches:
        page.get_by_role("table").get_by_text(dispatch["name"], exact=True).click()
        expect(shown.locator("h2")).to_have_text(dispatch["name"])
        assert shown.locator(".sources li").all_inner_texts() == [f"{x['op']} {x['node']}" for x in dispatch["sources"]]
        assert shown.locator(".reasons li").all_inner_texts() == dispatch["reasons"]
        expect(shown.locator("pre")).to_have_js_property(
            "textContent", Path(f"dump/{dispatch['kernel']}.s").read_text()
        )
    assert dispatches[1]["kernel"] == names[0] and dispatches[1]["sources"][0]["node"] == NAME
    assert (page.title(), page.locator("img").count()) == ("model.onnx: profile", 0)

    assert page.locator("#timeline rect").count() == len(names) - 1  # One branch is not taken.
    page.locator("#timeline rect").nth(1).click()
    expect(shown.locator("h2")).to_have_text(names[1])
    page.locator(f"#roofline a[href='#{names[2]}'] circle").click()
    expect(shown.locator("h2")).to_have_text(names[2])
    assert page.locator("#roofline polyline").count() == 1

    for descending in (True, False):
        page.get_by_role("button", name="share").click()
        shares = [float(text.strip("%-") or 0) for text in column(page, 3)]
        assert shares == sorted(shares, reverse=descending)
    page.get_by_role("button", name="dispatch").click()
    assert column(page, 1) == names


def test_stored_modules(profiled, monkeypatch):
    command("compile model.onnx --target sm_80")
    page = profiled("model.tcm --device emulator")
    page.locator("tbody a").first.click()
    expect(page.locator("section:visible pre")).to_contain_text(".target sm_80")
    expect(page.locator("main")).to_contain_text("the emulator's times say nothing")

    monkeypatch.setattr("tilecast.tools.report.measure_roofs", lambda *_: None)
    page = profiled(str(TESTS / "version_1.tcm"))
    page.locator("tbody a").first.click()
    expect(page.locator("section:visible")).to_contain_text("Profile the source model")


def test_a_dispatch_counts_the_bytes_that_it_reaches():
    text = "(int64[3] i, float[5, 8] x) => (float[3, 16] rows, float[5, 16] y) { rows = Gather(t, i) y = MatMul(x, w) }"
    module = tilecast.compile(onnx_model(text, t=randn(1000, 16).numpy(), w=randn(8, 16).numpy()))
    assert [dispatch.bytes for dispatch in module.dispatches] == [3 * 8 + 2 * 3 * 16 * 4, 4 * (5 * 8 + 8 * 16 + 5 * 16)]


def test_arithmetic_that_results_share_counts_once():
    text = "(float[5, 1] a, float[5, 8] b) => (float[5, 8] y) { e = Exp(a) y = Mul(e, b) }"
    assert sum(dispatch.flops for dispatch in tilecast.compile(onnx_model(text)).dispatches) == 5 + 5 * 8
    net = torch.nn.Sequential(*(torch.nn.Conv2d(128, 128, side, padding=side // 2) for side in (1, 3, 1)))
    _, before, products, *_, after, _ = tilecast.compile(net, (randn(1, 128, 56, 56),)).dispatches
    assert products.flops == 2 * 36 * 14 * 14 * 128 * 128  # By Winograd's method.
    assert (
        0 < after.flops < before.flops < 2 * 2 * 6**3 * 14 * 14 * 128
    )  # Two dense 6x6 products for each tile and channel.
