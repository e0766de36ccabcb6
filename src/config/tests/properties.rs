//! Property tests, which must hold for any input.

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed};
use secrecy::ExposeSecret;

use super::*;
use crate::config::{Credentials, Origin, options, syntax};

/// Ways for the secret `@@` to end up in the wrong place.
const LEAKS: &[&str] = &[
    "password = @@",
    "password = a$@@",
    "password = ${@@}",
    "password = @@ # comment",
    "password = <@@>",
    "password @@",
    "password @@=",
    "passwrod = @@",
    "password =\n@@",
    "password = a\n@@==",
    "password = a\n  @@",
    "username = a\n  password = @@",
    "password = @@\nregion_name = $password\ntimeout = $region_name",
    "password = @@\nauth_section = $password",
    "token = @@\n[neutron_defaults]\nresource_tags = a,${neutron.token}",
    "[neutron_defaults]\npod_subnet = a\n  password = @@",
    "[neutron_defaults]\npod_subnet = a\n  password: @@",
    "auth_section = a\n  password = @@",
    "auth_url = https://u:@@@k.test",
    "auth_url = https://u:@@#/@k.test:port",
    "auth_url = u:@@@k.test",
    "auth_url = http://u:a$@@@k.test",
    "[neutron]password = @@",
    "[neutron] @@",
];

fn noise() -> impl Strategy<Value = String> {
    r#"[a-c0-2 \t\r\n\\$={}:\[\]#;,."'<>@/é\x{a0}\x{85}\x{2028}\x{feff}]{0,16}"#
}

/// Generates real options with odd values, most of which get past the syntax check.
fn plausible_file() -> impl Strategy<Value = String> {
    let opts: Vec<_> = options::all().filter(|opt| opt.is_applied()).collect();
    let value = prop_oneof![
        noise().prop_map(|text| text.replace(['\r', '\n'], "\n ")),
        noise().prop_map(|text| format!("http://{}", text.replace(['\r', '\n'], ""))),
        select(opts.clone()).prop_map(|opt| format!("${{{}.{}}}", opt.section, opt.name)),
    ];
    let entry = (select(opts), value).prop_map(|(opt, value)| format!("[{}]\n{} = {value}\n", opt.section, opt.name));
    prop::collection::vec(entry, 0..6).prop_map(|entries| entries.concat())
}

fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(0x6f73_6c6f), failure_persistence: None, cases: 512, ..Config::default() }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn any_file_gives_problems_of_one_line_each(
        bytes in prop_oneof![any::<Vec<u8>>(), plausible_file().prop_map(String::into_bytes)],
        role in select(vec![Role::Controller, Role::Daemon]),
    ) {
        let mut inputs = valid_and("");
        inputs.layers.push(Layer::File { path: "any.conf".into(), bytes });
        let report = inputs.report(role);
        for problem in report.errors.iter().chain(&report.warnings) {
            prop_assert!(!problem.to_string().contains(['\n', '\r']), "{problem}");
        }
    }

    #[test]
    fn no_line_swallows_the_option_after_it(lines in prop::collection::vec(noise(), 0..4)) {
        let text = format!("[a]\n{}\n[b]\nlast = value\n", lines.join("\nkey =").replace('\r', "\n"));
        let entries = syntax::parse("f".as_ref(), text.as_bytes(), &mut Report::default());
        let origin = Origin::File { path: "f".into(), line: text.lines().count() };
        let wanted = syntax::Entry { section: "b".into(), key: "last".into(), value: "value".into(), origin };
        prop_assert_eq!(entries.last(), Some(&wanted));
    }

    #[test]
    fn any_password_can_be_written(password in "[ -~é]{1,24}") {
        let written = password.replace('$', "$$");
        // No spelling gives a backslash before a dollar sign, in oslo either.
        prop_assume!(!password.contains("\\$"));
        let credentials = valid_and(&format!("[neutron]\npassword = \"{written}\"")).controller().cloud.credentials;
        let Credentials::Password { password: read, .. } = credentials.value else { panic!("another method") };
        prop_assert_eq!(read.expose_secret(), password);
    }

    #[test]
    fn no_report_shows_a_secret(leak in select(LEAKS), secret in "[a-z]{2}[0-9][a-zA-Z0-9]{9}") {
        let inputs = valid_and(&format!("[neutron]\n{}\n", leak.replacen("@@", &secret, 1)));
        for role in [Role::Controller, Role::Daemon] {
            let report = format!("{:?}", inputs.report(role));
            prop_assert!(!report.to_lowercase().contains(&secret.to_lowercase()), "{report}");
        }
    }
}
