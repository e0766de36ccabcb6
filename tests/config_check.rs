//! `kuryrctl config check`, as an operator runs it.
#![cfg(test)]

use std::process::{Command, Output};
use std::{fs, io};

use tempfile::TempDir;

const NODE: &str = "[kubernetes]\napi_root = http://api.test:8080\n";
const LOGIN: &str = "[neutron]\nauth_url = http://keystone.test/v3\nuser_id = u\n";
const PLACEMENT: &str = "[neutron_defaults]\npod_subnet = pods\npod_security_groups = open\n";

fn check(directory: &TempDir, text: &str) -> Command {
    fs::write(directory.path().join("kuryr.conf"), text).unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_kuryrctl"));
    command.args(["config", "check", "--config-file", "kuryr.conf"]).current_dir(directory).env_clear();
    command
}

/// Returns both streams, with each run of white space as one space.
#[track_caller]
fn expect(command: &mut Command, code: i32, parts: &[&str]) -> String {
    let Output { status, stdout, stderr } = command.output().unwrap();
    let said = String::from_utf8([stdout, stderr].concat()).unwrap().split_whitespace().collect::<Vec<_>>().join(" ");
    assert_eq!(status.code(), Some(code), "{said}");
    assert!(parts.iter().all(|part| said.contains(part)), "expected {parts:?} in: {said}");
    said
}

#[test]
fn a_nodes_file_passes_but_not_as_a_controllers() {
    let directory = TempDir::new().unwrap();
    let settings = ["Checked for kuryr-daemon", "api_root = http://api.test:8080 # kuryr.conf:2", "br-int # default"];
    expect(&mut check(&directory, NODE), 0, &settings);
    expect(check(&directory, NODE).args(["--role", "controller"]), 78, &["error: [neutron] auth_url: is not set"]);
}

#[test]
fn secrets_are_masked_wherever_they_turn_up() {
    let directory = TempDir::new().unwrap();
    let text = format!("{NODE}{PLACEMENT}{LOGIN}auth_url = http://u:hunter2@k.test\nregion_name = x$password\n");
    let masked = ["password = **** # $OS_NEUTRON__PASSWORD", "region_name = ****", "auth_url = http://****@k.test"];
    let said = expect(check(&directory, &text).env("OS_NEUTRON__PASSWORD", "hunter2"), 0, &masked);
    assert!(said.contains("Checked for kuryr-controller") && !said.contains("hunter2"), "{said}");
}

#[test]
fn a_secret_comes_from_a_systemd_credential() {
    let directory = TempDir::new().unwrap();
    let mut command = check(&directory, &format!("{NODE}{PLACEMENT}{LOGIN}"));
    command.env("CREDENTIALS_DIRECTORY", directory.path());
    expect(&mut command, 78, &["password: is not set"]);
    fs::write(directory.path().join("kuryr.password"), "pa$word\n").unwrap();
    expect(&mut command, 0, &["password = **** # systemd credential kuryr.password"]);
    fs::write(directory.path().join("kuryr.password"), b"\xff").unwrap();
    expect(&mut command, 78, &["kuryr.password: [neutron] password: cannot be read"]);
}

#[test]
fn a_named_file_must_be_readable() {
    let directory = TempDir::new().unwrap();
    let mut command = check(&directory, &format!("{NODE}token_file = token\n"));
    expect(&mut command, 78, &["kuryr.conf:3: [kubernetes] token_file: the file cannot be read"]);
    fs::write(directory.path().join("token"), "abc").unwrap();
    expect(&mut command, 0, &["is valid"]);
}

#[test]
fn a_closed_stdout_does_not_change_the_verdict() {
    let directory = TempDir::new().unwrap();
    let (reader, writer) = io::pipe().unwrap();
    drop(reader);
    expect(check(&directory, NODE).stdout(writer), 0, &["is valid"]);
}
