"""Flower's own pages and buttons, in Chromium. TEST_SCREENSHOTS names a folder for pictures."""

import os
import shutil
from pathlib import Path

import psutil
import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By

import budgeted_tasks as bt
from tests.cli.tasks import import_orders

pytestmark = pytest.mark.slow

FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--window-size=1100,1300",
]


def program(*names):
    if path := next(filter(None, map(shutil.which, names)), None):
        return path
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{names[0]} is not on PATH")


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    options = webdriver.ChromeOptions()
    options.binary_location = program("chromium", "chromium-browser", "google-chrome")
    as_root = ["--no-sandbox"] if os.geteuid() == 0 else []  # It will not start as root without.
    for flag in *FLAGS, *as_root, f"--user-data-dir={tmp_path_factory.mktemp('chromium')}":
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(program("chromedriver"))) as driver:
        driver.implicitly_wait(30)
        yield driver


def page(browser, flower, result, state):
    """Open a task's page once it has a state, and return its rows."""
    flower.shows(result, state)
    browser.get(f"{flower.url}/task/{result.id}")
    names, values = (browser.find_elements(By.TAG_NAME, tag) for tag in ("dt", "dd"))
    rows = {name.text.capitalize(): value.text for name, value in zip(names, values, strict=True)}
    assert rows["Status"] == state
    return rows


def press(browser, label):
    browser.find_element(By.XPATH, f"//button[text()='{label}']").click()


def photograph(browser, name):
    if folder := os.environ.get("TEST_SCREENSHOTS"):
        browser.find_element(By.ID, "task-page").screenshot(str(Path(folder) / f"{name}.png"))


def test_terminate_stops_a_running_task_cleanly(browser, flower):
    result = import_orders.delay("orders.csv")
    flower.stack.saw(result, "holding")
    page(browser, flower, result, "STARTED")
    press(browser, "Terminate")
    assert "was cancelled: terminated" in page(browser, flower, result, "REVOKED")["Exception"]
    photograph(browser, "terminated")
    status = bt.status(result.id)
    assert (status.state, status.forced) == ("cancelled", False)
    assert psutil.Process(flower.stack.saw(result, "cleanup")["pid"]).status() != "zombie"


def test_revoke_keeps_a_queued_task_from_starting(browser, flower):
    stack, ahead = flower.stack, import_orders.delay()
    stack.saw(ahead, "holding")
    result, behind = import_orders.delay("orders.csv"), import_orders.delay()
    page(browser, flower, result, "RECEIVED")
    press(browser, "Revoke")
    assert "was cancelled: revoked" in page(browser, flower, result, "REVOKED")["Exception"]
    stack.open(ahead)
    stack.open(behind)
    flower.shows(behind, "SUCCESS")
    assert "was cancelled: revoked" in page(browser, flower, result, "REVOKED")["Exception"]
    photograph(browser, "revoked")
    assert (bt.status(result.id).state, stack.events(result)) == ("cancelled", [])


def test_a_timeouts_page_says_whose_limit_fired(browser, flower):
    result = import_orders.apply_async(["orders.csv"], budget=2)
    cause = page(browser, flower, result, "FAILURE")["Exception"]
    photograph(browser, "timed_out")
    assert cause.startswith("DeadlineExceeded(")
    assert 'ran out of the shared deadline in stage "save"' in cause
