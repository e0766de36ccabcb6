# The entry points. Each target installs the Debian packages that it lacks, which takes root.

BUILD_PACKAGES := build-essential ca-certificates clang debhelper
CHECK_PACKAGES := iproute2 python3 python3-venv shellcheck
IMAGE_PACKAGES := binutils ca-certificates netbase nftables
RPM_PACKAGES := build-essential ca-certificates clang git rpm
LAB_PACKAGES := ca-certificates curl debian-archive-keyring iproute2 mmdebstrap mount procps systemd-container

KEEP := tools/keep-owner
CARGO := $(KEEP) tools/cargo
VENV := target/venv
PYTEST := $(KEEP) tools/test-in-lab $(VENV)/bin/pytest --verbose --durations=10 $(PYTEST_ARGS)
RELEASES := tests/e2e/releases
# The markers, beside ovs, of the tests that `test-lab` leaves to a target of their own.
OWN_TARGET := slow services published policy recovery takeover chaos packages bootstrap operations bindings hybrid choices ingress
OWN_TARGET += upgrade traefik releases joining tenant

# Cargo's name for how the programs are built.
export PROFILE ?= release
# A directory of programs that are built already, for deb, rpm and image to pack.
export PROGRAMS ?=
export PYTHONDONTWRITEBYTECODE := 1
MAKEFLAGS += --no-print-directory

.PHONY: test-joining test-tenant test-oldest test-newest
.PHONY: help demo test lint lint-packages test-unit test-controller test-lab test-slow test-services test-policy test-ovs test-recovery
.PHONY: test-upgrade test-takeover test-packages test-bootstrap test-operations test-bindings test-choices test-ingress
.PHONY: test-traefik test-published conformance chaos fuzz bench scale build deb rpm image lab-image stand-ins clean root rust lint-and-build

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  make %-16s %s\n", $$1, $$2 }' Makefile

# The lab's image mostly waits for the network, so `demo` and `test` build it while Rust compiles.
demo: root rust ## Boot a lab, install the packages on it and show pods and Services (root)
	@tools/apt-install $(sort $(BUILD_PACKAGES) $(LAB_PACKAGES))
	@$(MAKE) -j2 lab-image deb
	@tests/lab/demo

# `test` packs the programs that the Rust tests are built with, which spares it a second compilation of everything. The
# lab's tests mostly wait, so the Rust tests run beside them, at a low priority.
test: root rust ## lint, test-unit and test-lab (root)
	@tools/apt-install $(sort $(BUILD_PACKAGES) $(CHECK_PACKAGES) $(LAB_PACKAGES))
	@$(MAKE) -j2 lab-image lint-and-build
	@$(MAKE) -j2 test-lab test-unit PROFILE=dev

lint-and-build:
	@$(MAKE) lint
	@$(MAKE) build PROFILE=dev

lint: rust $(VENV)/installed ## Check the format and lint Rust, its crates, shell, Python and the alert rules
	@tools/apt-install $(BUILD_PACKAGES) $(CHECK_PACKAGES)
	$(CARGO) fmt --all --check
	shellcheck --external-sources $$(tools/scripts shell)
	$(KEEP) $(VENV)/bin/ruff check $$(tools/scripts python)
	$(KEEP) $(VENV)/bin/ruff format --check $$(tools/scripts python)
	$(KEEP) $(VENV)/bin/mypy $$(tools/scripts python | grep -v -e ^tests/e2e/ -e ^tests/bench/ -e ^tests/conformance/)
	@# These by themselves, because mypy takes no two modules named `run`.
	$(KEEP) $(VENV)/bin/mypy $$(tools/scripts python | grep ^tests/bench/)
	$(KEEP) $(VENV)/bin/mypy $$(tools/scripts python | grep ^tests/conformance/)
	tools/check-links
	$(KEEP) tools/checker cargo-deny --locked check licenses bans sources
	$(KEEP) tools/checker promtool check rules etc/kuryr/monitoring/alerts.yaml
	$(KEEP) tools/checker promtool test rules tests/monitoring/alerts.yaml
	$(CARGO) clippy --locked --workspace --all-targets -- -D warnings

lint-packages: deb rpm ## Check the packages with lintian and rpmlint
	@tools/apt-install lintian rpmlint
	tools/lint-packages

test-unit: rust ## Run the Rust tests
	@tools/apt-install $(BUILD_PACKAGES) $(CHECK_PACKAGES)
	nice -n 19 $(CARGO) test --locked --workspace

test-controller: rust ## Run only the tests of the controller against in-memory Kubernetes and OpenStack, optimised
	@tools/apt-install $(BUILD_PACKAGES)
	$(CARGO) test --locked --release --test controller

test-lab: root deb stand-ins lab-image $(VENV)/installed ## Run the end-to-end tests on a fresh lab (root)
	$(PYTEST) -m '$(foreach marker,$(OWN_TARGET),not $(marker) and) not ovs'

test-slow: root deb lab-image $(VENV)/installed ## Run the slow end-to-end tests on a fresh lab (root)
	$(PYTEST) -m 'slow and not ovs'

test-services: root deb stand-ins lab-image $(VENV)/installed ## Run the long tests of Services on a fresh lab (root)
	$(PYTEST) -m services

test-published: root deb lab-image $(VENV)/installed ## Run the long tests of floating IPs and their annotations on a fresh lab (root)
	$(PYTEST) -m published

test-policy: root deb lab-image $(VENV)/installed ## Run the long tests of policies and namespaces on a fresh lab (root)
	$(PYTEST) -m policy

test-ovs: root deb lab-image $(VENV)/installed ## Run the ML2/OVS end-to-end tests on a fresh lab (root)
	TEST_LAB_BACKEND=ovs $(PYTEST) -m ovs

test-recovery: root deb lab-image $(VENV)/installed ## Run the long tests of failover, orphans and nodes on a fresh lab (root)
	$(PYTEST) -m recovery

test-takeover: root deb lab-image $(VENV)/installed ## Take a running Python Kuryr over, and go back, on a fresh lab (root)
	tests/lab/python-kuryr install
	TEST_LAB_FQDN=0 $(PYTEST) -m takeover

test-upgrade: root deb lab-image $(VENV)/installed ## Upgrade a lab that runs the last release, under traffic (root)
	@tools/apt-install git
	$(KEEP) tools/build-released
	TEST_LAB_EMPTY=1 LAB_PACKAGES=$(CURDIR)/target/released $(PYTEST) -m upgrade

test-packages: root lint-packages image lab-image $(VENV)/installed ## Try each way to install on a fresh lab (root)
	$(PYTEST) -m packages

test-bootstrap: root deb lab-image $(VENV)/installed ## Test `kuryrctl bootstrap` on a lab with no project or network (root)
	TEST_LAB_EMPTY=1 $(PYTEST) -m bootstrap

test-joining: root deb lab-image $(VENV)/installed ## Add and remove a node, and run on ten-minute tokens for half an hour (root)
	TEST_LAB_EMPTY=1 $(PYTEST) -m joining

test-tenant: root deb image lab-image $(VENV)/installed ## Install, upgrade and remove the chart as a plain tenant, on VMs (root)
	TEST_LAB_EMPTY=1 TEST_LAB_EXTRAS=1 $(PYTEST) -m tenant

test-operations: root deb lab-image $(VENV)/installed ## Run the long tests of kuryrctl, metrics and reload on a fresh lab (root)
	$(PYTEST) -m operations

test-bindings: root deb lab-image $(VENV)/installed ## Test each way to attach a pod, on two fresh labs (root)
	TEST_LAB_EXTRAS=1 $(PYTEST) -m bindings
	TEST_LAB_BACKEND=ovs $(PYTEST) -m hybrid

test-choices: root deb lab-image $(VENV)/installed ## Test what a pod can choose by annotation, on a fresh lab (root)
	$(PYTEST) -m choices

test-ingress: root deb stand-ins lab-image $(VENV)/installed ## Test Ingresses and Routes with Barbican and HAProxy on a fresh lab (root)
	TEST_LAB_BACKEND=ovs $(PYTEST) -m ingress

test-traefik: root deb lab-image $(VENV)/installed ## Run the commands of docs/traefik.md on a fresh lab (root)
	tests/lab/fetch-traefik
	$(PYTEST) -m traefik

test-oldest: root deb stand-ins lab-image $(VENV)/installed ## Send traffic through every feature on Debian 12's Zed (root)
	TEST_LAB_RELEASE=oldest $(PYTEST) @$(RELEASES)/every-feature.txt $(RELEASES)/test_oldest.py

test-newest: root deb stand-ins lab-image $(VENV)/installed ## Send traffic through every feature on the newest Neutron and Octavia (root)
	TEST_LAB_RELEASE=newest $(PYTEST) @$(RELEASES)/every-feature.txt @$(RELEASES)/newest.txt

conformance: root deb lab-image ## Build Kubernetes' own network tests and run them on a fresh lab; takes CONFORMANCE_ARGS (root)
	@tools/apt-install dpkg-dev python3
	$(KEEP) tests/conformance/run $(CONFORMANCE_ARGS)

chaos: root deb lab-image $(VENV)/installed ## Soak a fresh lab in faults; takes CHAOS_SEED and CHAOS_MINUTES (root)
	$(PYTEST) -m chaos --capture=no

fuzz: rust ## Fuzz the INI, CNI, OVSDB and VIF parsers, each for FUZZ_SECONDS
	@tools/apt-install $(BUILD_PACKAGES)
	$(KEEP) tests/fuzz/run

bench: root deb lab-image ## Time pods, Services, policies and traffic against the Python Kuryr and others (root)
	@tools/apt-install python3
	$(KEEP) tests/bench/run $(BENCH_ARGS)

scale: root build lab-image $(VENV)/installed ## Measure the controller with simulated nodes (root)
	$(KEEP) $(VENV)/bin/python tests/scale/run $(SCALE_ARGS)

build: rust ## Build the programs into target/release
	@tools/apt-install $(BUILD_PACKAGES)
	$(if $(PROGRAMS),,$(KEEP) tools/build-programs)

deb: build ## Build the Debian packages into target/packages
	$(KEEP) tools/build-deb

rpm: rust ## Build the source and binary RPMs into target/packages, compiling offline
	@tools/apt-install $(RPM_PACKAGES)
	$(KEEP) tools/build-rpm

image: build ## Build the container image into target/packages, with no container engine
	@tools/apt-install $(IMAGE_PACKAGES)
	$(KEEP) tools/build-image

lab-image: root ## Install what the lab needs and fill its cache (root)
	@tools/apt-install $(LAB_PACKAGES)
	tests/lab/lab build

clean: ## Delete target/; labs and their cache stay
	rm -rf target

# The contract tests run this program. With PROFILE=dev it has been built together with the others.
stand-ins: build
	$(if $(filter dev,$(PROFILE)),@test -x target/debug/stand-ins,$(CARGO) build --locked --package stand-ins)

root:
	@[ "$$(id -u)" = 0 ] || { echo "This needs root: run 'sudo make $(MAKECMDGOALS)'" >&2; exit 1; }

rust:
	@tools/cargo --version >/dev/null

$(VENV)/installed: tools/requirements.txt
	@tools/apt-install $(CHECK_PACKAGES)
	$(KEEP) /usr/bin/python3 -m venv --clear $(VENV)
	$(KEEP) $(VENV)/bin/pip install --quiet --requirement $<
	@$(KEEP) touch $@
