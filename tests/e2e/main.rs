//! The real `phoenix` binary against real clients and origins, on loopback. One module a topic;
//! `harness` has what they share, and docs/testing.md an example.

#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]
#![allow(unreachable_pub, reason = "nothing links to a test binary")]

mod fleet;
mod harness;
mod replicas;

mod accelerator;
mod access_log;
mod acme;
mod bad_requests;
mod cache_conformance;
mod cache_crowds;
mod cache_disk;
mod caching;
mod clients;
mod conclaves;
mod config;
mod crashes;
mod failover;
mod files;
mod firewall;
mod floods;
mod gramine;
mod http2;
mod key_store;
mod keyless;
mod keyserver;
mod large_bodies;
mod library;
mod lifecycle;
mod origin_login;
mod origins;
mod outages;
mod packaging;
mod platforms;
mod provider;
mod proxying;
mod purging;
mod randomness;
mod revocation;
mod ring;
mod secrecy;
mod segments;
mod selftest;
mod sharing;
mod status_page;
mod tenancy;
mod tenants;
mod time;
mod tls;
mod trust;
mod verify;
mod vm;
mod volumes;
mod wordpress;
