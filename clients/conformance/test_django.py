"""The backend keeps the promises of Django's documentation on its cache framework, inside Django."""

import asyncio
import uuid

import django
import pytest
from django.conf import settings
from django.core.cache import cache, caches
from django.http import HttpResponse
from django.test import Client, override_settings
from django.urls import path
from django.views.decorators.cache import cache_page


def visits(request):
    request.session["visits"] = request.session.get("visits", 0) + 1
    return HttpResponse(request.session["visits"])


settings.configure(
    ALLOWED_HOSTS=["testserver"],
    MIDDLEWARE=["django.contrib.sessions.middleware.SessionMiddleware"],
    ROOT_URLCONF=__name__,
    SECRET_KEY="for tests",
    SESSION_ENGINE="django.contrib.sessions.backends.cache",
)
django.setup()
urlpatterns = [path("page", cache_page(600)(lambda _: HttpResponse(uuid.uuid4()))), path("visits", visits)]


@pytest.fixture(autouse=True)
def backends(address):
    backend = {"BACKEND": "tallybox.django.TallyboxCache", "LOCATION": address, "OPTIONS": {"timeout": 30}}
    with override_settings(CACHES={"default": backend, "other": backend | {"KEY_PREFIX": "other"}}):
        yield


def ttl(key):
    return cache.client.ttl(f"django//:1:{key}")


def test_pages_and_sessions_are_kept():
    browser = Client()
    assert browser.get("/page").content == browser.get("/page").content
    assert [browser.get("/visits").content for _ in range(2)] == [b"1", b"2"]


@pytest.mark.parametrize("value", [None, True, 0, -7, 2**70, 1.5, "12", b"12", "", {"a": [1, (2,)]}])
def test_a_value_comes_back_as_it_was(value):
    cache.set("key", value)
    found = cache.get("key", "missing")
    assert (found, type(found), "key" in cache) == (value, type(value), True)


def test_timeouts_are_the_default_given_never_or_at_once():
    cache.set_many({"default": 1, "zero": 1})
    cache.set("given", 1, 1000)
    cache.set("never", 1, None)
    cache.set("zero", 1, 0)
    assert 200 < ttl("default") <= 300 < ttl("given") <= 1000
    assert (ttl("never"), ttl("zero")) == (float("inf"), None)


def test_add_touch_and_delete_tell_what_they_did():
    assert [cache.add("key", 1), cache.add("key", 2), cache.add("key", 3, 0), cache.get("key")] == [
        True,
        False,
        False,
        1,
    ]
    assert [cache.touch("key", None), ttl("key"), cache.touch("absent")] == [True, float("inf"), False]
    assert [cache.delete("key"), cache.delete("key")] == [True, False]
    assert [cache.add("key", 1, 0), cache.get("key"), cache.get_or_set("key", lambda: 5)] == [True, None, 5]


def test_many_keys_and_versions():
    assert cache.set_many({"a": 1, "b": None}, version=2) == []
    assert (cache.get_many(["a", "b", "c"], version=2), cache.get_many(["a"])) == ({"a": 1, "b": None}, {})
    assert (cache.decr_version("a", version=2), cache.get("a")) == (1, 1)
    cache.delete_many(["a"])
    cache.delete_many([])
    assert "a" not in cache


def test_incr_needs_its_key_keeps_its_ttl_and_is_atomic_when_awaited_too():
    with pytest.raises(ValueError):
        cache.incr("n")
    cache.set("n", None)
    with pytest.raises(TypeError):
        cache.incr("n")
    cache.set("n", 10, 1000)

    async def count():
        return await asyncio.gather(*(cache.aincr("n") for _ in range(10)))

    assert (max(asyncio.run(count())), cache.decr("n", 5)) == (20, 15)
    assert 300 < ttl("n") <= 1000


def test_clear_leaves_other_caches_and_counters_alone():
    cache.set("key", 1)
    caches["other"].set("key", 2)
    cache.client.incr("visits")
    cache.clear()
    assert (cache.get("key"), caches["other"].get("key"), cache.client.incr("visits")) == (None, 2, 2)
